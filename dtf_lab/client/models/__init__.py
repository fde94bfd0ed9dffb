"""What training returns."""
