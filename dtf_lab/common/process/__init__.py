"""This process: its memory, its kernel and its noise."""
