"""The TensorFlow page in the Dask dashboard."""
