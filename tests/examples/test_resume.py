import subprocess
import time

import pytest

from tests.examples import scripts
from tests.support import read_scalars

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("script", "epochs", "tag"),
    [("gan.py", 2, "valid/ema_fid"), ("classifier.py", 4, "valid/loss")],
)
def test_a_killed_run_ends_as_the_whole_one_does(tmp_path, capsys, script, epochs, tag):
    options = "--batch-size", 8, "--epochs", epochs, "--log-dir"
    scripts.run_here(script, *options, "whole", cwd=tmp_path)
    expected = read_scalars(tmp_path / "whole")[tag]

    with subprocess.Popen(
        scripts.command(script, *options, "cut"),
        cwd=tmp_path,
        env=scripts.variables(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        while process.poll() is None and not any(tmp_path.glob("cut/checkpoints/*.pt")):
            time.sleep(0.02)
        process.kill()
    assert len(read_scalars(tmp_path / "cut")[tag]) < len(expected)

    result = scripts.run(script, *options, "cut", cwd=tmp_path)
    assert "Warning" not in result.stderr
    assert "AutoResume: going on" in result.stdout
    assert read_scalars(tmp_path / "cut")[tag] == expected

    capsys.readouterr()
    scripts.run_here(script, *options, "cut", cwd=tmp_path)
    assert "the run had already finished" in "".join(capsys.readouterr())
    assert read_scalars(tmp_path / "cut")[tag] == expected
