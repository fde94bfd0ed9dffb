"""How messages travel: Dask's connections, a node's socket pair, and our own sockets."""
