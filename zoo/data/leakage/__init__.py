"""Data leakage detection: near-duplicate images, texts and table rows, and columns that determine the target."""
