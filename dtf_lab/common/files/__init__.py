"""Files on any fsspec store."""
