"""One reader per file format, and the header and footer detection that they share."""
