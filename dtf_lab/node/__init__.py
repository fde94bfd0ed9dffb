"""All that runs in a node process, or in the launcher that forks it."""
