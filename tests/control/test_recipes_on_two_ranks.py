import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import needs_fsdp
from tests.control import recipes_on_two_ranks as script
from tests.support import joined, mlp


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_two_ranks_give_the_table_and_the_average_of_one_process(wrapper, tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", script.__name__, str(rank), str(tmp_path), wrapper],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()

    assert [process.returncode for process in processes] == [0, 0]
    assert ["train_loss" in text for text in printed] == [True, False]
    expected = script.train(mlp(), [joined(window) for window in script.WINDOWS])
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=1e-5)
