"""What `fit` was called with, checked before anything starts."""
