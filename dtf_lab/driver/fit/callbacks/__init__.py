"""Keras callbacks, which run once, where the fit is driven."""
