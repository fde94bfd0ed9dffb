"""Snapshots and runs as text, HTML and SVG, for whichever process shows them."""
