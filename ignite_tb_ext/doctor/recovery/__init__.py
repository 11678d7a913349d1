"""Going back to a checkpoint when a run has diverged, and trying remedies from there."""
