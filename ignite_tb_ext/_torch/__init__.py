"""Helpers that know no handler, and every use of a private name of torch or Ignite."""
