"""How raw columns become tensors."""
