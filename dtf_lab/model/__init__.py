"""Keras models as they travel between processes. These modules import TensorFlow."""
