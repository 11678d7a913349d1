"""The Python in the README and the docs runs."""

import re
from pathlib import Path

import pytest
from ignite.engine import Events

from tests.test_docstrings import namespace

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_code_runs(page, tmp_path, monkeypatch):
    """Each block stands alone, and may take for granted what the docstrings' examples do."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), namespace())


def test_the_manuals_csv_sink_keeps_its_history_over_a_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall((ROOT / "docs" / "extending.md").read_text("utf-8"))
    (script,) = (block for block in blocks if "class CsvSink" in block)
    script = script.replace('AutoResume("checkpoints")', 'AutoResume("checkpoints", every=2)')

    crashing = namespace()
    crashing["trainer"].on(Events.ITERATION_STARTED(once=4))(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        exec(script, crashing)
    with open("losses.csv", "a") as file:
        file.write("1")  # a row that was cut short
    exec(script, namespace())

    rows = [line.split(",") for line in Path("losses.csv").read_text().splitlines()]
    assert [int(step) for step, tag, _ in rows if tag == "train/loss"] == [1, 2, 3, 4]
