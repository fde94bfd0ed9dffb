"""The driver's end of a feed."""
