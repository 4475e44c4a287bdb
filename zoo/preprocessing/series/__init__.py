"""Time series: parsing a long table, arranging it on a regular grid, and cutting it into windows."""
