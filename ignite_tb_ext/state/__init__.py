"""What a run's state is, and where.

`walk` finds it. `Snapshot` copies it and restores it in place, and `TrackedState` gives what has
changed in it, for a checkpoint.
"""
