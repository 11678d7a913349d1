"""Handlers that only watch, one to a file."""
