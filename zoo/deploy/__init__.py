"""Exporting a model as files that run without zoo."""
