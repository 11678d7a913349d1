"""Step events and control for an engine whose step function stays as it is."""
