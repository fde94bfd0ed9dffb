"""Work that goes on in the background, and its progress."""
