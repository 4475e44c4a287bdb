"""Parsers that convert a column's text to numbers, dates, categories and missing values."""
