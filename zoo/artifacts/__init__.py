"""Checkpoints, their migrations, and run directories."""
