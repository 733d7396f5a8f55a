"""The version of each stored format, and the upgrades from every earlier version.

Each `upgrade_` function converts a file's content to what this release would have written.
"""
