"""From a path to `Data`: listing, a reader for each format, then labels and splits."""
