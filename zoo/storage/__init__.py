"""Input locations (paths, patterns, archives and URLs), protected outputs, the cache and the model hub."""
