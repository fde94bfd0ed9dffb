"""Everything that can be fed, seen as numbered partitions, and where those are computed."""
