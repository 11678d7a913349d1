"""Promise 8: made-up secrets and marked samples, and a search of all that is written or printed."""

import argparse
import dataclasses
import struct
import warnings
import zipfile

import fsspec
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch.utils.data import DataLoader

import ignite_tb_ext as tb
from tests.contracts.scenario import Augmented, Scenario
from tests.contracts.table import SINKS, TOGETHER, WITH_RIVALS

SECRET = "MADEUP"  # in every planted secret
SAMPLE_TEXT = "Patient Zero"
# These exist to show samples, so their sinks have been asked for them. Their checkpoints have not.
SHOW_SAMPLES = {"ImageGrids", "PredictionTable"}


class Marked(Augmented):
    """With no noise, so that a stored sample has the data set's own bits."""

    def __init__(self, size):
        super().__init__(size)
        self.transform, self.login = Fetcher(f"t-{SECRET}-1", 3), f"d-{SECRET}-2"

    def __getitem__(self, index):
        return self.images[index], self.labels[index]


@dataclasses.dataclass
class Fetcher:
    """Its `repr` shows everything, and no name says that it is a secret."""

    address: str
    retries: int

    def __call__(self, *_):
        return torch.zeros((), device=Scenario.device)


class Notifier:
    def __init__(self, channel, token, fails=False):
        self.channel, self.token, self.fails = channel, token, fails

    def __call__(self, engine):
        if self.fails:
            url = f"https://bob:u-{SECRET}-3@example.invalid/a?api_key=q-{SECRET}-4&page=2"
            raise ConnectionError(f"{url} does not know {self.token}")


class Gate(tb.Control):
    def __init__(self, licence, threshold=0.5):
        super().__init__()
        self.licence, self.threshold = licence, threshold


class Reporter(tb.Observer):
    def __init__(self, sink, account):
        super().__init__(sink, every=3)
        self.account = account

    def observe(self, engine):
        raise ConnectionError(f"no answer to password='p-{SECRET}-5', or to e-{SECRET}-6")


def settings():
    return argparse.Namespace(
        hf_token=f"c-{SECRET}-7",
        max_tokens=512,
        tokenizer="kept-name",
        store={"mirrors": [{"secretKey": f"c-{SECRET}-8"}], "url": f"ftp://bob:c-{SECRET}-9@host"},
        argv=["--lr", "0.1", "--wandb-api-key", f"c-{SECRET}-10"],
    )


def script(rows, folder, sink, url, *, fails):
    run = Scenario(folder)
    run.loader, run.valid_loader = (DataLoader(Marked(size), 4) for size in (23, 10))
    run.images = run.loader.dataset.images[:4]
    for row in (row for row in rows if row.name != "AutoResume"):
        its_sink = tb.MemorySink() if row.name in SHOW_SAMPLES else sink
        handler, engine = row.build(run, its_sink)
        handler.attach(engine)
    (folder / "dataset" / ".env").write_text(f"f-{SECRET}-11")
    texts = tb.create_evaluator(run.model, prepare_batch=lambda batch, **_: batch[1:])
    for handler in (
        tb.AutoResume(url, every=2, keep=99, storage_options={"key": f"o-{SECRET}-12"}),
        tb.RunConfig(sink, settings()),
        tb.ModelArtifact(sink, metadata={"api_key": f"m-{SECRET}-13"}),
        tb.Regularizer(Fetcher(f"r-{SECRET}-14", 1), name="fetched"),
        tb.Validate(texts, [([SAMPLE_TEXT], run.images[:1].numpy(), None)], every_epochs=99),
        Gate(f"g-{SECRET}-15-{fails}"),
        Reporter(sink, f"a-{SECRET}-16"),
    ):
        handler.attach(run.trainer)
    notifier = Notifier(f"n-{SECRET}-17", f"n-{SECRET}-18", fails)
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=9), notifier)
    run.run()


def written(folder, store):
    """Every file's bytes, and what is compressed in them."""
    for path in (path for path in folder.rglob("*") if path.is_file() and path.name != ".env"):
        yield str(path), path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((f"{path}/{name}", archive.read(name)) for name in archive.namelist())
    yield from store.items()


def traces_of_samples():
    """Each sample's first value, as a tensor, a pickle and a page of text would hold it."""
    yield SAMPLE_TEXT.encode()
    for image in torch.cat([Marked(size).images for size in (23, 10)]):
        value = image.flatten()[0].item()
        yield from (struct.pack("<f", value), struct.pack(">d", value), repr(value).encode())


@pytest.mark.parametrize(
    ("rows", "kind"),
    [(TOGETHER, "tensorboard"), pytest.param(WITH_RIVALS, "wandb", marks=pytest.mark.slow)],
    ids=["tensorboard", "wandb"],
)
def test_no_secret_and_no_sample_is_written_or_printed(rows, kind, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", f"e-{SECRET}-6")
    url = f"memory://bob:w-{SECRET}-19@{kind}/saved"
    with warnings.catch_warnings(record=True) as caught, SINKS[kind](tmp_path) as (sink, _):
        warnings.simplefilter("always")
        with pytest.raises(ConnectionError):
            script(rows, tmp_path, sink, url, fails=True)
        script(rows, tmp_path, sink, url, fails=False)

    memory, root = fsspec.url_to_fs(url)
    checkpoints = {name: memory.cat_file(name) for name in memory.find(root)}
    said = "\n".join([*(str(warning.message) for warning in caught), capfd.readouterr().out])
    found = dict(written(tmp_path, checkpoints | {"the terminal": said.encode()}))
    everything = b"".join(found.values())
    assert sum(name.endswith(".pt") for name in checkpoints) >= 6
    for kept in ("kept-name", "max_tokens", "retries=3", "ConnectionError ended", "going on after"):
        assert kept.encode() in everything, kept
    assert "Reporter could not log" in said
    needles = [SECRET.encode(), *traces_of_samples()]
    leaks = [
        (name, content[max(at - 20, 0) : at + 20])
        for name, content in found.items()
        for at in map(content.find, needles)
        if at >= 0
    ]
    assert leaks == []


def test_the_doctor_saves_no_label_and_no_hash_of_a_sample(tmp_path):
    def saved_after(seed):
        x = torch.randn(64, 4, generator=torch.Generator().manual_seed(seed))
        model = torch.nn.Linear(4, 3)
        trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0), F.cross_entropy)
        (doctor := tb.Doctor(every=2)).attach(trainer)
        trainer.run(list(zip(x.split(8), x[:, :3].argmax(1).split(8), strict=True)))
        return doctor.state_dict()["inspector"]

    assert saved_after(1) == saved_after(2)
