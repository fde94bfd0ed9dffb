"""What processes say to each other: typed messages, records and snapshots."""
