"""The names by which a model refers to our hooks, if an earlier release pickled it with them on.

Models are now copied and pickled without these hooks. Old files open through these aliases.
"""

import sys

from ignite_tb_ext.control.precision import half_model
from ignite_tb_ext.observe import activations


class _Hook:
    """An activation probe's hook, which does nothing outside its run."""

    def __call__(self, *arguments: object) -> None:
        pass


def register_pickled_names() -> None:
    sys.modules["ignite_tb_ext.control.half_model"] = half_model
    vars(activations)["_Hook"] = _Hook
