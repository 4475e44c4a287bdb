"""Fine-tuning a pretrained encoder: the base module, its callbacks, and feature extraction."""
