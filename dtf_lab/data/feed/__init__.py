"""From partitions to batches: the survey, the order of rows, blocks and streams."""
