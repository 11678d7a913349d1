"""Where records go, and the background worker that takes them there."""
