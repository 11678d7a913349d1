"""Handlers that change training, one to a file."""
