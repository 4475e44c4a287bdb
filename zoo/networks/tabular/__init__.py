"""The networks and layers for tables."""
