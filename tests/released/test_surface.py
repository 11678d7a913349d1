"""A program that follows the released docs keeps working."""

from pathlib import Path

import pytest

from tests.released.surface import TAGS, tags
from tests.test_docs import run, snippets
from tests.test_docstrings import namespace

PAGES = sorted(Path(__file__).with_name("snippets").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_of_a_released_page_still_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = namespace() if page.name == "README.md" else {}
    run(page, snippets(page), given | {"__name__": "__main__"})


def test_every_released_tag_is_still_logged(tmp_path):
    assert set(TAGS.read_text("utf-8").splitlines()) - tags(tmp_path) == set()
