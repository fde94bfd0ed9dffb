"""How this process finds a cluster, and tells others of it."""
