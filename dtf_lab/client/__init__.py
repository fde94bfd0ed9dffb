"""What runs in the user's process: the public classes and functions."""
