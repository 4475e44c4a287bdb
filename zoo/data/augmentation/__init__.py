"""Image augmentation, applied to whole batches on their device."""
