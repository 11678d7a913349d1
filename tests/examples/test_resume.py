import re
import subprocess
import time

import pytest

from tests.examples import scripts
from tests.support import read_scalars

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("script", "epochs", "tag"),
    [
        ("gan.py", 8, "valid/fid"),
        ("classifier.py", 16, "valid/loss"),
        ("image_to_image.py", 5, "valid/loss"),
    ],
)
def test_a_killed_run_ends_as_the_whole_one_does(tmp_path, script, epochs, tag):
    options = "--epochs", epochs, "--log-dir"
    scripts.run(script, *options, "whole", cwd=tmp_path)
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

    # The second time, the run is finished already.
    for _ in range(2):
        result = scripts.run(script, *options, "cut", cwd=tmp_path)
        assert "Warning" not in result.stderr
        assert not re.search(r"Epoch \[1/", result.stderr)
        assert read_scalars(tmp_path / "cut")[tag] == expected
