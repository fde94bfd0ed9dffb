"""How workers share what they have learned: one class for each mode of `fit`."""
