"""Arguments and settings, and how they are checked."""
