"""The base classes of observers, and the helpers that they share."""
