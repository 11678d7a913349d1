"""What is built from this checkout is a working library outside it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXTRAS = ("wandb", "matplotlib", "tensorboard")

USERS_SCRIPT = f"""
import sys

sys.modules.update(dict.fromkeys({EXTRAS}))  # importing any of these now fails

import torch
import ignite_tb_ext as library

print(library.__file__)
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
trainer = library.create_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
with library.TensorBoardSink("log") as sink:
    library.Monitor(sink, loss_every=1, histograms_every=1, stats_every=1).attach(trainer)
    trainer.run([(torch.randn(6, 4), torch.arange(6) % 3)] * 2)
    for needs_extra in (library.WandbSink, library.LivePlot, lambda: library.ModelGraph(sink)):
        try:
            needs_extra()
        except ModuleNotFoundError as error:
            print(error)
"""

pytestmark = pytest.mark.slow


def python(*arguments, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def files_in(folder):
    return {
        path.relative_to(folder).as_posix()
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files behind and would pick up those of an earlier one."""
    copy = tmp_path_factory.mktemp("source")
    for name in ("ignite_tb_ext", "tests", "examples", "benchmarks", "docs"):
        shutil.copytree(ROOT / name, copy / name)
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, copy)
    return copy


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """An sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder, source)
    return folder


@pytest.fixture(scope="module")
def installed(dist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (wheel,) = dist.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder, wheel)
    return folder


def test_the_wheel_holds_the_whole_package_and_nothing_else(source, installed):
    files = {name for name in files_in(installed) if ".dist-info/" not in name}
    assert files == {f"ignite_tb_ext/{name}" for name in files_in(source / "ignite_tb_ext")}
    assert "ignite_tb_ext/py.typed" in files


def test_the_sdist_holds_the_tests_and_what_they_need(source, dist):
    (sdist,) = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    folders = ("tests/", "examples/", "benchmarks/", "docs/")
    needed = {name for name in files_in(source) if name.startswith(folders)}
    assert {"README.md", "LICENSE", "mkdocs.yml", "tox.ini", *needed} - held == set()


def test_the_wheel_trains_without_the_extras_and_says_how_to_get_them(installed, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # -S leaves out the .pth files, through which an editable install would show the checkout.
    path = [str(installed), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    result = python("-S", "-c", USERS_SCRIPT, cwd=tmp_path, env=environment)

    origin, *errors = result.stdout.splitlines()
    assert Path(origin).is_relative_to(installed)
    for extra, error in zip(EXTRAS, errors, strict=True):
        assert f'pip install ".[{extra}]"' in error
    log = EventAccumulator(str(tmp_path / "log"), size_guidance={"histograms": 0}).Reload()
    assert [event.step for event in log.Scalars("train/loss")] == [1, 2]
    assert [event.step for event in log.Histograms("model/weights/bias")] == [1, 2]
