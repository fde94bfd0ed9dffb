"""Saved models and checkpoints as they are stored, and the migrations from older forms."""
