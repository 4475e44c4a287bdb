"""Cache entries for decoded, encoded and large datasets."""
