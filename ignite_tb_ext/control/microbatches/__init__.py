"""`Microbatches`: one update from a batch that does not fit in memory."""
