"""The Dask scheduler and worker plugins. Nothing here imports TensorFlow."""
