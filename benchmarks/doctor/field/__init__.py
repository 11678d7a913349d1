"""Training scripts as people write them: bugs from public reports, and healthy runs."""
