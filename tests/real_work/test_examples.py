"""The single-file examples that fine-tune a pretrained model."""

import csv

import numpy as np
import PIL.Image
import pytest
import torch

from tests.examples import scripts
from tests.support import read_events, read_scalars, values

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def last_accuracy(folder):
    return values(read_scalars(folder)["valid/accuracy"])[-1]


def test_the_saved_resnet_reads_the_held_out_digits(tmp_path, monkeypatch):
    names = scripts.run_here("fine_tuning.py", "--epochs", 1, "--size", 32, cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    saved = torch.load(names["log_dir"] / "model.pt")
    assert saved["classes"] == list("0123456789")
    model = timm.create_model("resnet18", num_classes=10).eval().requires_grad_(False)
    model.load_state_dict(saved["model"])

    held_out = [names["plain"][index] for index in names["valid"].indices]
    images, labels = torch.utils.data.default_collate(held_out)
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    assert accuracy > 0.8
    assert last_accuracy(names["log_dir"]) == pytest.approx(accuracy)
    assert "valid/predictions" in read_events(names["log_dir"]).Tags()["images"]


def test_a_resnet_is_fine_tuned_on_a_few_pictures_of_ones_own(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        for index in range(5):
            noise = np.random.randint(256, size=(40 + 9 * index, 60, 3), dtype=np.uint8)
            PIL.Image.fromarray(noise).save(tmp_path / "pets" / name / f"{index}.jpg")
    names = scripts.run_here("fine_tuning.py", "--data", "pets", "--epochs", 1, cwd=tmp_path)
    saved = torch.load(tmp_path / names["log_dir"] / "model.pt")
    assert saved["classes"] == ["cat", "dog"]
    assert len(saved["model"]["fc.bias"]) == 2


def test_the_saved_text_classifier_works_in_a_pipeline(tmp_path):
    names = scripts.run_here("hugging_face.py", "--epochs", 2, cwd=tmp_path)
    folder = tmp_path / names["log_dir"]
    classify = transformers.pipeline("text-classification", str(folder / "model"), device="cpu")
    texts, labels = zip(*(names["rows"][index] for index in names["valid"].indices), strict=True)
    accuracy = np.mean(np.array([best["label"] for best in classify(list(texts))]) == labels)
    assert accuracy > 0.8
    assert last_accuracy(folder) == pytest.approx(accuracy)


def test_a_text_classifier_is_fine_tuned_on_a_csv_file(tmp_path):
    rows = [(("bad", "good")[n % 2], f'Café {n}, "open"\nall day') for n in range(10)]
    with open(tmp_path / "reviews.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("label", "text"), *rows])
    names = scripts.run_here("hugging_face.py", "--csv", "reviews.csv", "--epochs", 1, cwd=tmp_path)
    assert names["rows"] == [(text, label) for label, text in rows]
    config = transformers.AutoConfig.from_pretrained(tmp_path / names["log_dir"] / "model")
    assert config.id2label == {0: "bad", 1: "good"}


def read_by(script, *arguments, cwd):
    """The script's names, when it has read its data and fails for want of a model."""
    (cwd / "no-model").mkdir()
    with pytest.raises((RuntimeError, ValueError, OSError)) as caught:
        scripts.run_here(script, *arguments, "--model", "./no-model", cwd=cwd)
    return next(e.frame.f_locals for e in caught.traceback if str(e.path).endswith(script))


CLEAN = 'text,label\n"Café, ""open""",good\nDull,bad\nFine,good\n'
SAVED = {
    "semicolons": CLEAN.replace(",g", ";g").replace(",b", ";b").replace(",l", ";l").encode(),
    "tabs in UTF-16": CLEAN.replace(",g", "\tg")
    .replace(",b", "\tb")
    .replace(",l", "\tl")
    .encode("utf-16"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "a title, capitals and empty cells": (
        "Reviews\n\nText, Label ,\n" + CLEAN[11:] + ",,\n\n"
    ).encode(),
    "a label spelt otherwise": CLEAN.replace("Fine,good", "Fine, Good. ").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_csv_file_is_read_however_it_was_saved(way, tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(SAVED[way])
    rows = read_by("hugging_face.py", "--csv", "a.csv", cwd=tmp_path)["rows"]
    assert rows == [('Café, "open"', "good"), ("Dull", "bad"), ("Fine", "good")]
    assert "Classes: bad (1), good (2)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Slow, dull,bad\n", "Line 5 .* too many cells"),
        (CLEAN + "Slow,\n", "Line 5 .* lacks its text or its label"),
        (CLEAN + '"Slow,bad\nNice,good\n', "each quote is closed"),
        (CLEAN.replace("label", "class"), "no header"),
        (CLEAN.replace("bad", "good"), "two or more"),
    ],
)
def test_a_malformed_csv_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    with pytest.raises(SystemExit, match=message):
        scripts.run_here("hugging_face.py", "--csv", "a.csv", cwd=tmp_path)


def write_pictures(root, *folders):
    """Of 16 bits, and stored with the bright top on the left."""
    values, exif = np.zeros((4, 6), np.uint16), PIL.Image.Exif()
    values[:, :3], exif[0x0112] = 100 * 257, 6
    for folder in folders:
        (root / folder).mkdir(parents=True)
        PIL.Image.fromarray(values).save(root / folder / "a.png", exif=exif)
        (root / folder / "._a.png").write_text("no picture")


def test_a_given_split_of_pictures_is_used_and_they_are_upright(tmp_path, capsys):
    write_pictures(tmp_path / "pets", "train/cat", "train/dog", "train/.old", "val/cat", "val/dog")
    names = read_by("fine_tuning.py", "--data", tmp_path / "pets", cwd=tmp_path)
    assert names["augmented"].classes == ["cat", "dog"]
    assert names["plain"].root == tmp_path / "pets/val"
    assert np.asarray(names["plain"][0][0])[:, 0, 0].tolist() == [100, 100, 100, 0, 0, 0]
    assert "Left out: 6 files" in capsys.readouterr().out


def test_pictures_whose_classes_are_in_doubt_are_refused(tmp_path):
    write_pictures(tmp_path, "cat/2023", "cat/2024", "dog/2023", "dog/2024")
    with pytest.raises(SystemExit, match=r"\['cat', 'dog'\], and in those \['2023', '2024'\]"):
        scripts.run_here("fine_tuning.py", "--data", tmp_path, cwd=tmp_path)
