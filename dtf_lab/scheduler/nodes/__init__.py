"""Nodes: where they go, and how they are started, replaced, added and ended."""
