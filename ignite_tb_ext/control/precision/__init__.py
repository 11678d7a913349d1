"""Mixed precision (AMP), with loss scaling and master weights."""
