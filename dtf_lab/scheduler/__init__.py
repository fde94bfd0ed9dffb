"""What runs in the Dask scheduler: all shared state, and the dashboard. No TensorFlow."""
