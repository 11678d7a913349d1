"""Tables, files and users' text in TensorBoard, read back through its own renderer."""

import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorboard.plugin_util import markdown_to_safe_html

from ignite_tb_ext import TensorBoardSink, views
from ignite_tb_ext.sinks.tensorboard import markdown
from tests.support import decode_png, read_events

AWKWARD = [
    "a | b",
    "`code` and ```",
    "line\nbreak",
    "<b>bold</b> <script>alert(1)</script> &amp; &#35;",
    "*stars* __init__ snake_case",
    "[link](target) ![image](target) <a@b.c>",
    "# no heading",
    "- no item",
    "1. no item",
    "---",
    "    indented",
    "ends in \\",
    "\\| \\`",
    "猫 é 🙂",
]
TEXTS = st.text("ab1 .\n\\`*_-+=#|<>&;[]()!~:{}\"'", min_size=1, max_size=12).filter(
    lambda text: text == text.strip("\n") and " \n" not in text + "\n"  # nothing to see there
)


class Page(HTMLParser):
    """What a browser would show: all text, a table's cells, and the tags that were used."""

    def __init__(self, source):
        super().__init__()
        self.text, self.rows, self.tags, self._in_cell = "", [], set(), False
        self.feed(markdown_to_safe_html(source))
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True
        elif tag == "br":
            self.handle_data("\n")

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        data = data.replace("\xa0", " ")
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data


def page_of(folder, tag):
    (event,) = read_events(folder).Tensors(tag)
    return Page(event.tensor_proto.string_val[0])


def sheet_of(folder, tag):
    (event,) = read_events(folder).Images(tag)
    return decode_png(event.encoded_image_string)


def area_of(sheet, colour):
    return int((sheet == colour).all(-1).sum())


def test_cells_and_column_names_are_shown_as_typed(tmp_path):
    with TensorBoardSink(tmp_path) as sink:
        sink.table("t", [{"a|<i>": text, "list": [text]} for text in AWKWARD], 3)
    page = page_of(tmp_path, "t")
    assert page.rows == [["a|<i>", "list"], *([text, f"[{text}]"] for text in AWKWARD)]
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td", "br"}


@pytest.mark.parametrize("text", [*AWKWARD, "\n".join(AWKWARD)])
def test_text_is_shown_as_typed(text, tmp_path):
    with TensorBoardSink(tmp_path) as sink:
        sink.text("t", text, 3)
    page = page_of(tmp_path, "t")
    assert page.text.removesuffix("\n") == text
    assert page.tags <= {"p", "pre", "code"}


@settings(max_examples=150)
@given(TEXTS)
@example("a\n\n\nb")
def test_any_punctuation_survives_a_cell_and_a_page(text):
    assert Page(markdown.table(["x", "y"], [[text, 1]])).rows[1] == [text, "1"]
    assert Page(markdown.block(text)).text.removesuffix("\n") == text


def test_a_table_of_one_column_is_still_a_table():
    assert Page(markdown.table(["x"], [["a"], [None], ["b"]])).rows == [["x"], ["a"], [""], ["b"]]


def test_numbers_lose_digits_only_after_the_point(tmp_path):
    values = [torch.tensor(0.1), 1234567.25, 12345678901, float("nan"), 1e-9, None, True]
    with TensorBoardSink(tmp_path) as sink:
        sink.table("t", [{"n": 1, "v": value} for value in values], 0)
    shown = [row[1] for row in page_of(tmp_path, "t").rows[1:]]
    assert shown == ["0.1", "1234567", "12345678901", "nan", "1e-09", "", "True"]


def test_pictures_make_a_contact_sheet_and_words_a_page(tmp_path):
    colours = [(250, 0, 0), (0, 250, 0), (0, 0, 250)]
    rows = [{"x": PIL.Image.new("RGB", (8, 8), c), "note": "long | " * 40} for c in colours]
    with TensorBoardSink(tmp_path) as sink:
        sink.table("t", [*rows, {"note": "no picture"}], 0)
    sheet = sheet_of(tmp_path, "t")
    assert [area_of(sheet, colour) for colour in colours] == [96 * 96] * 3
    assert page_of(tmp_path, "t/text").rows[1] == [rows[0]["note"].strip()]


def test_captions_are_drawn(tmp_path):
    with TensorBoardSink(tmp_path) as sink:
        for tag in ("cat", "dog"):
            sink.table(tag, [{"x": torch.ones(8, 8), "label": tag}], 0)
    assert not np.array_equal(sheet_of(tmp_path, "cat"), sheet_of(tmp_path, "dog"))


def test_a_mask_is_drawn_in_the_colours_of_its_legend(tmp_path):
    overlay = views.Mask(["a", "b", "absent"]).show(torch.tensor([[0, 1], [1, 1]]))
    with TensorBoardSink(tmp_path) as sink:
        sink.table("t", [{"mask": overlay}], 0)
    sheet, swatch = sheet_of(tmp_path, "t"), 12 * 12
    first, second = overlay.drawn()[0]
    assert (area_of(sheet, first), area_of(sheet, second)) == (48**2 + swatch, 3 * 48**2 + swatch)


def test_a_table_is_a_snapshot_of_dicts_or_of_a_dataframe(sink):
    picture, scores = np.zeros((2, 2, 3), np.uint8), torch.tensor([1.0, 2.0])
    sink.table("dicts", [{"p": picture}, {"s": scores}], 1)
    picture += 9
    scores += 9
    sink.table("frame", pd.DataFrame({"n": [1, 2], "w": ["a", "b"]}), 2)

    [(_, table)] = sink.tables["dicts"]
    assert table["p"][0].max() == 0
    assert table["s"] == [None, [1.0, 2.0]]
    assert sink.tables["frame"][0][1].rows == [[1, "a"], [2, "b"]]


@pytest.mark.parametrize("rows", [[[1, 2]], {"a": [1]}, 3])
def test_rows_without_column_names_are_refused(rows, sink):
    with pytest.raises(TypeError, match="one dict for each row"):
        sink.table("t", rows, 0)


def test_a_file_leaves_a_note(tmp_path):
    (tmp_path / "vocab.txt").write_text("12345")
    with TensorBoardSink(tmp_path / "logs") as sink:
        sink.file("vocab", tmp_path / "vocab.txt", 7, metadata={"k": "<b>"})
        with pytest.raises(FileNotFoundError, match="does not exist"):
            sink.file("vocab", tmp_path / "missing.txt", 7)
    assert json.loads(page_of(tmp_path / "logs", "vocab").text) == {
        "name": "vocab",
        "path": str(tmp_path / "vocab.txt"),
        "files": 1,
        "bytes": 5,
        "metadata": {"k": "<b>"},
    }
