"""Jobs: their states, the nodes that they hold, and what outlives them."""
