"""The input types: tabular columns, images, texts, and combinations of them."""
