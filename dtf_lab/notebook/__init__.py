"""What runs in a notebook's kernel: the magic and the panel."""
