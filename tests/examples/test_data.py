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
    assert models.UNet(shape)(images).shape == images.shape
    gan, labels = scripts.module("gan"), loaded.test.tensors[1]
    assert gan.Generator(shape, 10)(gan.fixed_noise(4), labels).shape == images.shape
    assert gan.Critic(shape, 10)(images, labels).shape == (4, 1)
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
        image = by_class(loaded)[name.partition("/")[0]]
        expected = torch.tensor(colour, dtype=torch.uint8).view(3, 1, 1).expand(3, 32, 32)
        torch.testing.assert_close(image, expected, atol=2, rtol=0)
    first, second, count = capsys.readouterr().err.splitlines()
    assert "Left out 4 files" in count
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


def write_greys(folder, *shades):
    folder.mkdir(parents=True)
    for shade in shades:
        Image.new("L", (8, 8), shade).save(folder / f"{shade}.png")


def shades_by_class(loaded):
    samples = [*loaded.train, *loaded.test]
    return sorted((loaded.classes[label], int(pixels(image).max())) for image, label in samples)


def test_links_are_followed_and_a_class_has_the_name_of_its_link(tmp_path, capsys):
    write_greys(tmp_path / "pets/dog", 10, 20)
    write_greys(tmp_path / "store/n0123", 30, 40)
    (tmp_path / "pets/cat").symlink_to("../store/n0123")
    (tmp_path / "pets/dog/more.png").symlink_to(tmp_path / "store/n0123/30.png")
    (tmp_path / "link").symlink_to("pets")
    expected = [("cat", 30), ("cat", 40), ("dog", 10), ("dog", 20), ("dog", 30)]
    assert shades_by_class(data.load_data(str(tmp_path / "link"))) == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("pets/dog/loop", "pets/dog"),
        ("pets/dog/loop", "pets"),
        ("pets/dog/loop", "."),
        ("store/loop", "pets"),
        ("pets/another_name", "pets/dog"),
    ],
)
def test_a_folder_that_is_reached_twice_is_refused(tmp_path, link, target):
    write_greys(tmp_path / "pets/dog", 10, 20)
    write_greys(tmp_path / "store", 30, 40)
    (tmp_path / "pets/cat").symlink_to(tmp_path / "store")
    (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(data.DataError, match=r"are the same folder\. Remove the link"):
        data.load_data(str(tmp_path / "pets"))


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "val")])
def test_a_split_that_is_given_is_used(tmp_path, train, test):
    write_greys(tmp_path / train / "cat", 10, 20)
    write_greys(tmp_path / train / "dog", 30)
    write_greys(tmp_path / test / "dog", 40, 50)
    write_greys(tmp_path / train / ".ipynb_checkpoints", 60)
    loaded = data.load_data(str(tmp_path))
    assert shades_by_class(loaded._replace(train=[])) == [("dog", 40), ("dog", 50)]
    assert shades_by_class(loaded._replace(test=[])) == [("cat", 10), ("cat", 20), ("dog", 30)]


def test_two_levels_that_could_be_the_classes_are_named(tmp_path):
    for name in ("cat/2023", "cat/2024", "dog/2023", "dog/2024"):
        write_greys(tmp_path / name, 10, 20)
    with pytest.raises(data.DataError, match=r"\['cat', 'dog'\], and in those \['2023', '2024'\]"):
        data.load_data(str(tmp_path))


@pytest.mark.parametrize(
    ("dtype", "black", "white", "is_usual"),
    [
        (np.float32, 0, 1, True),
        (np.float32, 0, 255, False),
        (np.float32, -1, 1, False),
        (np.float32, 0, 1e-3, False),
        (np.uint16, 0, 65535, True),
        (np.uint16, 0, 4095, False),
        (np.int32, -1000, 3000, False),
    ],
)
def test_deep_tiffs_share_one_scale(tmp_path, capsys, dtype, black, white, is_usual):
    ramp = np.linspace(0, 1, 32 * 32).reshape(32, 32)
    written = {f"times{gain}": gain * ramp for gain in (0.25, 0.5, 0.75, 1)}
    for name, shades in written.items():
        (tmp_path / name).mkdir()
        values = (black + shades * (white - black)).astype(dtype)
        Image.fromarray(values).save(tmp_path / name / "a.tif")
    write_greys(tmp_path / "bytes", 77)

    read = by_class(data.load_data(str(tmp_path)))
    assert read.pop("bytes").unique().tolist() == [77]
    for name, shades in written.items():
        np.testing.assert_allclose(read[name][0], 255 * shades, atol=1)
    said = capsys.readouterr().err
    assert said == "" if is_usual else f"{black} is taken as black, {white} as white" in said


def test_nan_in_a_float_tiff_is_its_darkest_shade(tmp_path, capsys):
    values = np.full((32, 32), 0.2, np.float32)
    values[0, :3] = np.nan, np.inf, 0.8
    for index in range(4):
        Image.fromarray(values).save(tmp_path / f"{index}.tif")
    Image.fromarray(values * np.nan).save(tmp_path / "empty.tif")
    (image,) = by_class(data.load_data(str(tmp_path))).values()
    assert image[0, 0, :4].tolist() == [51, 204, 204, 51]
    assert "empty.tif: it holds only NaN" in capsys.readouterr().err


def test_a_wrong_folder_says_what_to_pass(tmp_path):
    with pytest.raises(data.DataError, match=r"is not a folder\. For --data, pass digits"):
        data.load_data(str(tmp_path / "typo"))
    with pytest.raises(data.DataError, match="Found 0 readable pictures"):
        data.load_data(str(tmp_path))
