"""`tabular`, the default model."""
