"""What several of the handlers that change training share."""
