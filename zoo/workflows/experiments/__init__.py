"""The stored state of `crossval` and `tune`."""
