"""The client's side of `fit`, `evaluate` and `predict`."""
