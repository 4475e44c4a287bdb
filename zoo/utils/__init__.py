"""Logging, formatting, files, processes and hardware: the helpers that all packages share."""
