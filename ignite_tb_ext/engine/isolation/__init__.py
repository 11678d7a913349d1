"""Running a model, an evaluator or a trainer without side effects.

`snapshot` says what state is, and restores it. `preserve_state` does that around a block, and
`scratch_engine` gives an engine a run of its own, which its handlers do not see.
"""
