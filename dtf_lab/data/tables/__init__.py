"""Embedding tables that no one process holds, as they rest between rounds and in files."""
