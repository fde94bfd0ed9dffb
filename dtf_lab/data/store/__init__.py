"""Encoded rows that stay on the hosts, in memory and on disk."""
