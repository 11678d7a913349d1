"""Every use of a private name of torch or Ignite. Each has a test against the real library."""
