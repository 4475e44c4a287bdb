"""Pretrained encoders from timm and transformers."""
