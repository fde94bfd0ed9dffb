"""Formats that are text: CSV and its kin, and JSON Lines."""
