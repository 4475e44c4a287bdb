"""The training step as CUDA graphs, which the host launches with one call each."""
