"""A program that was written against a released version keeps working."""

import pytest

from tests.released.surface import TAGS, names, pinned_names, tags


def accepts_old_calls(old, new):
    """Old parameters keep their places and defaults, and new ones can be left out."""
    new = [bare if (bare := parameter.partition("=")[0]) in old else parameter for parameter in new]
    by_position = [parameter for parameter in old if "!" not in parameter and "**" not in parameter]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(by_position)] == by_position
        and set(old) <= set(new)
        and all("=" in parameter or "*" in parameter for parameter in added)
    )


def test_every_released_name_is_there_and_takes_the_same_calls():
    now = names()
    broken = {
        name: (old, now.get(name))
        for name, old in pinned_names().items()
        if name not in now or not accepts_old_calls(old, now[name])
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("x y=1 z=2 k!=0 j!=1", True),
        ("x=0 y=1 k!=0", True),
        ("y=1 x k!=0", False),
        ("x y=2 k!=0", False),
        ("x y=1", False),
        ("x y=1 k!=0 j!", False),
    ],
)
def test_the_comparison_notices_a_break(new, is_compatible):
    assert accepts_old_calls(["x", "y=1", "k!=0"], new.split()) == is_compatible


def test_every_released_tag_is_still_logged(tmp_path):
    assert set(TAGS.read_text("utf-8").splitlines()) - tags(tmp_path) == set()
