"""Find near-duplicates, outliers and label errors in a support set."""
