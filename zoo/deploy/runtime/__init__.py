"""The code that runs in an export, where it imports a copy of zoo's readers and preprocessing."""
