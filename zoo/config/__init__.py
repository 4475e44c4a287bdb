"""Configuration: merging a checkpoint's settings, recipes, YAML files, flags and keywords."""
