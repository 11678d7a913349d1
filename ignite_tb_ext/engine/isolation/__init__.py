"""Running a model, an evaluator or a trainer without side effects.

`preserve_state` restores the state around a block, and `scratch_engine` gives an engine a run of
its own, which its handlers do not see.
"""
