"""Initial weights from the training data or from another checkpoint."""
