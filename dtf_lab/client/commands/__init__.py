"""The commands and words that the magic and the command line share."""
