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


def test_the_default_run_makes_varied_digits_of_the_wanted_class(tmp_path):
    result = scripts.run("gan.py", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"tensorboard --logdir runs/{folder.name}" in result.stdout
    assert " updates, " in result.stderr
    assert len(result.stderr) < 5000
    assert "Warning" not in result.stderr

    scalars, events = read_scalars(folder), read_events(folder)
    for prefix in ("valid/", "valid/ema_"):
        assert values(scalars[f"{prefix}classes_covered"])[-1] == 10
        assert values(scalars[f"{prefix}fid"])[-1] < values(scalars[f"{prefix}fid"])[0] / 2
        assert 0.05 < values(scalars[f"{prefix}class_share/7"])[-1] < 0.15
    for network in ("generator", "critic"):
        assert steps(scalars[f"train/{network}_loss"])[:2] == [25, 50]
        assert min(values(scalars[f"{network}/gradients/global_norm"])) > 0
        assert any(tag.startswith(f"{network}/weights/") for tag in events.Tags()["histograms"])
        assert f"{network}/layer_maps/gradient_norm" in events.Tags()["images"]
    assert {node.name.split("/")[0] for node in events.Graph().node} == {"generator", "critic"}

    # A judge that the example knows nothing of looks at the generator that the user gets.
    gan, data = scripts.module("gan"), scripts.module("data").load_data()
    images, labels = data.train.tensors
    real, judge = images.flatten(1), SVC().fit(images.flatten(1), labels)
    generator = gan.Generator(data.shape, 10).eval().requires_grad_(False)
    generator.load_state_dict(torch.load(folder / "generator.pt"))
    wanted = torch.arange(1000) % 10
    samples = generator(torch.randn(1000, gan.LATENT_DIM), wanted).flatten(1)
    assert judge.score(samples, wanted) >= 0.95
    assert scripts.variety(samples) >= 0.5 * scripts.variety(real[:1000])

    # They lie about as far from the training digits as new real ones do: no copies, and no blur.
    made, held_out = (
        torch.cdist(new, real).min(1).values.median()
        for new in (samples, data.test.tensors[0].flatten(1))
    )
    assert 0.7 < made / held_out < 1.35

    sheet = scripts.tiles(np.array(PIL.Image.open(folder / "samples.png")), side=16)
    rows = judge.predict(sheet.reshape(100, -1)).reshape(10, 10)
    assert np.median(rows, axis=1).tolist() == list(range(10))

    def last_grid(name):
        grid = decode_png(events.Images(f"images/valid/{name}")[-1].encoded_image_string)
        return scripts.tiles(grid, side=16)

    np.testing.assert_allclose(last_grid("target"), images[:64, 0], atol=0.01)
    assert judge.score(last_grid("generated").reshape(64, -1), labels[:64]) > 0.8
    assert events.Images("samples")[-1].step == 2200


def test_a_few_unlabelled_pictures_will_do_and_each_run_gets_its_own_folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(7):
        noise = np.random.randint(256, size=(20 + 9 * index, 40, 3), dtype=np.uint8)
        PIL.Image.fromarray(noise).save(tmp_path / "photos" / f"{index}.PNG")
    for loss in ("hinge", "wasserstein"):
        options = "--data", "photos", "--epochs", 3, "--loss", loss
        scripts.run_here("gan.py", *options, cwd=tmp_path)
    folders = list((tmp_path / "runs").iterdir())
    first, second = (read_scalars(folder)["valid/fid"] for folder in folders)
    assert steps(first) == steps(second) == [1, 2, 3]
    assert values(first) != values(second)
    sheet = scripts.tiles(np.array(PIL.Image.open(folders[0] / "samples.png")), side=32)
    assert len(np.unique(sheet, axis=0)) == 100


def test_two_ranks_share_one_folder_and_one_wandb_run(tmp_path):
    result = scripts.run("gan.py", "--epochs", 2, "--wandb", cwd=tmp_path, ranks=2)
    (folder,) = (tmp_path / "runs").iterdir()
    assert len(re.findall("classes covered", result.stdout)) == 2
    assert result.stdout.count("tensorboard --logdir") == 1
    logged = read_scalars(folder)["valid/fid"]
    assert steps(logged) == [23, 46]  # 719 digits each, in batches of 32
    np.testing.assert_allclose(read_run(folder).series("valid/fid"), logged, rtol=1e-6)
