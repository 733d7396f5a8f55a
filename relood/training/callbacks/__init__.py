"""Callbacks for what Lightning does not provide."""
