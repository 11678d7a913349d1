import subprocess
import sys

import pytest

import ignite_tb_ext
from ignite_tb_ext._checks import import_extra


def test_every_exported_name_exists():
    assert set(ignite_tb_ext.__all__) <= set(vars(ignite_tb_ext))


@pytest.mark.slow
def test_importing_starts_no_thread_and_needs_no_extra():
    script = (
        "import sys, threading, ignite_tb_ext\n"
        "print(threading.active_count(), {'wandb', 'matplotlib', 'tensorboard'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 set()\n"


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    script = (
        "import sys, torch, ignite.handlers, ignite.metrics\n"
        "before = set(sys.modules)\n"
        "import ignite_tb_ext\n"
        "print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"torchvision", "torch._dynamo", "torch.distributed.tensor", "sympy", "scipy"}
    heavy |= {"pandas", "sklearn", "IPython", "fsspec", "transformers"}
    assert "ignite_tb_ext.functional" in loaded
    assert loaded & heavy == set()


def test_a_missing_extra_names_the_install_command():
    with pytest.raises(ModuleNotFoundError, match=r'Plot needs.*pip install "\.\[absent\]"'):
        import_extra("absent.part", "Plot")
