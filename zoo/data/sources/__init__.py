"""Loading datasets and pretrained vectors from their layouts on disk."""
