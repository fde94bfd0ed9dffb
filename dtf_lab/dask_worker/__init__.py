"""What runs in a Dask worker: its nodes' processes and their rows. No TensorFlow."""
