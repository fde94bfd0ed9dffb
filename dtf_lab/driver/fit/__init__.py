"""One fit, from its checked request to its outcome."""
