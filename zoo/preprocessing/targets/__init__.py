"""The target types: classes, labels, numbers and texts."""
