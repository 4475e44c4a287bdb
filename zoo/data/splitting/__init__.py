"""Train, validation and test splits, and cross-validation folds."""
