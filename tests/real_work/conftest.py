import importlib

import pytest

from tests.examples.scripts import EXAMPLES


@pytest.fixture(scope="module")
def load_example():
    """Imports an example by name, or skips the test if a package that it needs is missing."""

    def load(name, needs=None):
        if needs is not None:
            pytest.importorskip(needs, reason=f"needs {needs}: pip install '.[real-work]'")
        return importlib.import_module(name)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        patch.setattr("torch.cuda.is_available", lambda: False)  # references are on the CPU
        yield load
