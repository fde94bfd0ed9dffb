"""From sources to encoded, shuffled blocks. Nothing here imports TensorFlow."""
