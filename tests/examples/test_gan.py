import re

import numpy as np
import PIL.Image
import pytest
import torch
from sklearn.svm import SVC

from tests.examples import scripts
from tests.support import decode_png, read_events, read_scalars, steps, values
from tests.wandb_run import read_run

pytestmark = pytest.mark.slow


def tiles(sheet, count):
    """The 16×16 images in a square grid of `count`, enlarged four times, from −1 to 1."""
    corners = range(2, 66 * round(count**0.5), 66)
    found = [sheet[y : y + 64 : 4, x : x + 64 : 4, 0] for y in corners for x in corners]
    return np.stack(found) / 127.5 - 1


def test_the_default_run_makes_all_ten_digits(tmp_path):
    result = scripts.run("gan.py", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"tensorboard --logdir runs/{folder.name}" in result.stdout
    assert "Epoch [" in result.stderr
    assert "Warning" not in result.stderr

    scalars, events = read_scalars(folder), read_events(folder)
    assert values(scalars["valid/classes_covered"])[-1] == 10
    assert values(scalars["valid/fid"])[-1] < values(scalars["valid/fid"])[0] / 2
    for network in ("generator", "critic"):
        assert steps(scalars[f"train/{network}_loss"])[:2] == [25, 50]
        assert min(values(scalars[f"{network}/gradients/global_norm"])) > 0
        assert any(tag.startswith(f"{network}/weights/") for tag in events.Tags()["histograms"])
    assert {node.name.split("/")[0] for node in events.Graph().node} == {"generator", "critic"}

    # A judge that the example knows nothing of looks at the pictures that the user gets.
    images, labels = scripts.module("data").load_data().train.tensors
    judge = SVC().fit(images.flatten(1), labels)
    sheet = tiles(np.array(PIL.Image.open(folder / "samples.png")), 100)
    assert set(judge.predict(sheet.reshape(100, -1))) == set(range(10))
    nearest = torch.cdist(torch.tensor(sheet).float().flatten(1), images.flatten(1)).min(1).values
    among_real = torch.cdist(images[:100].flatten(1), images[100:].flatten(1)).min(1).values
    assert nearest.median() < 1.35 * among_real.median()

    def last_grid(name):
        return tiles(decode_png(events.Images(f"images/valid/{name}")[-1].encoded_image_string), 64)

    np.testing.assert_allclose(last_grid("target"), images[:64, 0], atol=0.01)
    assert np.abs(last_grid("generated") - sheet[:64]).mean() < 0.02


def test_a_few_pictures_will_do_and_each_run_gets_its_own_folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(7):
        noise = np.random.randint(256, size=(20 + 9 * index, 40, 3), dtype=np.uint8)
        PIL.Image.fromarray(noise).save(tmp_path / "photos" / f"{index}.PNG")
    for loss in ("hinge", "wasserstein"):
        scripts.run("gan.py", "--data", "photos", "--epochs", 3, "--loss", loss, cwd=tmp_path)
    first, second = (read_scalars(folder)["valid/fid"] for folder in (tmp_path / "runs").iterdir())
    assert steps(first) == steps(second) == [1, 2, 3]
    assert values(first) != values(second)


def test_two_ranks_share_one_folder_and_one_wandb_run(tmp_path):
    result = scripts.run("gan.py", "--epochs", 2, "--wandb", cwd=tmp_path, ranks=2)
    (folder,) = (tmp_path / "runs").iterdir()
    assert len(re.findall("classes covered", result.stdout)) == 2
    assert result.stdout.count("tensorboard --logdir") == 1
    logged = read_scalars(folder)["valid/fid"]
    assert steps(logged) == [23, 46]  # 719 digits each, in batches of 32
    np.testing.assert_allclose(read_run(folder).series("valid/fid"), logged, rtol=1e-6)
