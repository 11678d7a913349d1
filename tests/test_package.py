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


def test_a_missing_extra_names_the_install_command():
    with pytest.raises(ModuleNotFoundError, match=r'Plot needs.*pip install "\.\[absent\]"'):
        import_extra("absent.part", "Plot")
