"""A worker's loops for training and scoring."""
