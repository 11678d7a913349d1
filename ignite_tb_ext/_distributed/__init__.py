"""Groups of ranks, shards, and collectives that no rank may skip."""
