"""How many items a loss is a mean over, which is its weight among other batches."""
