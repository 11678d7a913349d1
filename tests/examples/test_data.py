import gzip
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import FashionMNIST
from torchvision.datasets.mnist import read_image_file

from tests.examples import scripts

data = scripts.module("data")
models = scripts.module("models")


def write_idx(folder, *, shape=(8, 8), gzipped=False, splits=("train", "t10k")):
    folder.mkdir(parents=True, exist_ok=True)
    for split in splits:
        images = np.random.randint(256, size=(20, *shape), dtype=np.uint8)
        labels = np.arange(20, dtype=np.uint8) % 10
        for name, array in ((f"{split}-images-idx3", images), (f"{split}-labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            raw = header + array.tobytes()
            path = folder / f"{name}-ubyte{'.gz' * gzipped}"
            path.write_bytes(gzip.compress(raw) if gzipped else raw)
    return images


def pixels(images):
    return ((images * data.STD + data.MEAN) * 255).round().to(torch.uint8)


def by_class(loaded):
    return {loaded.classes[label]: pixels(image) for image, label in [*loaded.train, *loaded.test]}


def test_digits_are_split_the_same_way_whatever_the_seed():
    first = data.load_data()
    torch.manual_seed(1)
    assert torch.equal(data.load_data().test.tensors[0], first.test.tensors[0])
    images = torch.cat([first.train.tensors[0], first.test.tensors[0]])
    assert len(images.flatten(1).unique(dim=0)) == 1797  # none is in both splits
    assert (images.min(), images.max()) == (-1, 1)
    assert first.test.tensors[1].unique().tolist() == list(range(10))


def test_idx_files_read_as_in_torchvision(tmp_path):
    write_idx(tmp_path)
    loaded = data.load_data(str(tmp_path))
    for split, name in ((loaded.train, "train"), (loaded.test, "t10k")):
        expected = read_image_file(str(tmp_path / f"{name}-images-idx3-ubyte"))
        assert torch.equal(pixels(split.tensors[0])[:, 0], expected)
        assert split.tensors[1].tolist() == [*range(10), *range(10)]
    assert loaded.classes == list("0123456789")


def test_gzipped_idx_files(tmp_path):
    written = write_idx(tmp_path / "fashion-mnist", gzipped=True)
    loaded = data.load_data(str(tmp_path / "fashion-mnist"))
    np.testing.assert_array_equal(pixels(loaded.test.tensors[0])[:, 0], written)
    assert loaded.classes[1] == "Trouser"


def test_idx_files_of_an_odd_size_without_a_test_pair_fit_every_model(tmp_path):
    write_idx(tmp_path, shape=(9, 10), splits=["train"])
    loaded = data.load_data(str(tmp_path))
    assert (len(loaded.train), len(loaded.test), loaded.shape) == (16, 4, (1, 12, 12))
    shape, images = loaded.shape, loaded.test.tensors[0]
    assert models.Generator(shape, 8)(torch.randn(4, 8)).shape == images.shape
    assert models.UNet(shape)(images).shape == images.shape
    assert models.Critic(shape)(images).shape == (4, 1)
    for classifier in (models.conv_classifier, models.RowReader):
        assert classifier(shape, 10)(images).shape == (4, 10)


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("keep", [0, 10, 500])
def test_a_cut_idx_file_is_named(tmp_path, gzipped, keep):
    write_idx(tmp_path, gzipped=gzipped)
    (path,) = tmp_path.glob("train-images*")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(data.DataError, match=r"Cannot read .*train-images.* Fetch it again"):
        data.load_data(str(tmp_path))


def test_a_missing_idx_file_is_named(tmp_path):
    write_idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(data.DataError, match="no t10k-labels-idx1-ubyte"):
        data.load_data(str(tmp_path))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of `tmp_path`, served on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()
        thread.join()


def test_fashion_mnist_is_downloaded_once(tmp_path, monkeypatch, server):
    written = write_idx(tmp_path / "mirror", gzipped=True)
    monkeypatch.setattr(data, "DOWNLOADS", tmp_path / "downloads")
    monkeypatch.setattr(FashionMNIST, "mirrors", [f"{server}/nowhere/"])
    monkeypatch.setattr(FashionMNIST, "resources", [(n, None) for n, _ in FashionMNIST.resources])
    with pytest.raises(data.DataError, match=r"(?s)Cannot download.*Pass --data a folder"):
        data.load_data("fashion-mnist")

    monkeypatch.setattr(FashionMNIST, "mirrors", [f"{server}/mirror/"])
    data.load_data("fashion-mnist")
    (tmp_path / "mirror").rename(tmp_path / "gone")
    loaded = data.load_data("fashion-mnist")
    np.testing.assert_array_equal(pixels(loaded.test.tensors[0])[:, 0], written)
    assert loaded.classes == FashionMNIST.classes


def test_pictures_of_every_size_mode_and_extension_keep_their_colour(tmp_path, capsys):
    palette = Image.new("P", (7, 7))
    palette.putpalette([10, 200, 30])
    pictures = {
        "rgb/a.JPG": (Image.new("RGB", (600, 300), (200, 30, 30)), (200, 30, 30)),
        "grey/a.Png": (Image.new("L", (5, 90), 77), (77, 77, 77)),
        "palette/a.gif": (palette, (10, 200, 30)),
        "clear/a.png": (Image.new("RGBA", (40, 40), (0, 0, 0, 0)), (255, 255, 255)),
        "cmyk/a.jpeg": (Image.new("CMYK", (33, 32), (255, 0, 0, 0)), (0, 255, 255)),
        "deep/a.tif": (Image.fromarray(np.full((9, 9), 257 * 90, np.uint16)), (90, 90, 90)),
        "nested/bits/a.bmp": (Image.new("1", (1, 1), 1), (255, 255, 255)),
    }
    for name, (picture, _) in pictures.items():
        (tmp_path / name).parent.mkdir(parents=True)
        picture.save(tmp_path / name)
    for stray in ("notes.txt", "rgb/._a.JPG", "rgb/fake.png"):
        (tmp_path / stray).write_text("no picture")
    (tmp_path / "rgb/cut.jpg").write_bytes((tmp_path / "rgb/a.JPG").read_bytes()[:900])
    (tmp_path / "folder.png").mkdir()

    loaded = data.load_data(str(tmp_path))
    assert len(loaded.train) + len(loaded.test) == len(pictures)
    for name, (_, colour) in pictures.items():
        image = by_class(loaded)[(tmp_path / name).parent.name]
        expected = torch.tensor(colour, dtype=torch.uint8).view(3, 1, 1).expand(3, 32, 32)
        torch.testing.assert_close(image, expected, atol=2, rtol=0)
    first, second = capsys.readouterr().err.splitlines()
    assert "cut.jpg" in first
    assert "fake.png" in second


def test_grey_photos_are_turned_upright_and_have_one_channel(tmp_path):
    picture, exif = Image.new("L", (64, 64)), Image.Exif()
    picture.paste(255, (0, 0, 32, 64))  # stored with its top on the left
    exif[0x0112] = 6
    for index in range(4):
        picture.save(tmp_path / f"{index}.jpg", exif=exif)
    (image,) = by_class(data.load_data(str(tmp_path))).values()
    assert image.shape == (1, 32, 32)
    assert image[0, :14].min() > 240
    assert image[0, 18:].max() < 15


def test_a_wrong_folder_says_what_to_pass(tmp_path):
    with pytest.raises(data.DataError, match=r"is not a folder\. For --data, pass digits"):
        data.load_data(str(tmp_path / "typo"))
    with pytest.raises(data.DataError, match="Found 0 readable pictures"):
        data.load_data(str(tmp_path))
