"""The outputs of `relood data shrink`: a directory of JPEG files, or WebDataset shards."""
