"""Sharded tables during a fit: on the ps nodes, and as the workers reach them."""
