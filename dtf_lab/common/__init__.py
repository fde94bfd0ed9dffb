"""What every process shares: errors, settings, logs, pickling and files."""
