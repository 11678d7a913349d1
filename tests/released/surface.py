"""The tags as they are now. `python -m tests.released.surface` adds new ones to the pinned file."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import ignite_tb_ext as tb
from tests.contracts.scenario import Scenario
from tests.contracts.table import TOGETHER
from tests.support import sgd

TAGS = Path(__file__).with_name("tags.txt")


def tags(folder):
    """Every `kind tag` that all handlers together log, and that a GAN's do."""
    run, sink = Scenario(folder), tb.MemorySink()
    for row in (row for row in TOGETHER if not row.users):
        handler, engine = row.build(run, sink)
        handler.attach(engine)
    tb.GradientStats(sink, every=2, per_layer=True).attach(run.trainer)
    run.run()

    generator = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Unflatten(1, (1, 2, 2)))
    critic = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    trainer = tb.create_gan_trainer(generator, critic, sgd(generator), sgd(critic), latent_dim=2)
    data = [torch.rand(4, 1, 2, 2)] * 2
    cadences = dict.fromkeys(("loss_every", "histograms_every", "stats_every", "images_every"), 2)
    tb.Monitor(sink, images=data, **cadences).attach(trainer)
    tb.ActivationStats(sink, every=1).attach(trainer)
    trainer.run(data)
    return {f"{type(record).__name__} {record.tag}" for record in sink.records}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        known = tags(Path(folder)) | set(TAGS.read_text("utf-8").splitlines())
    TAGS.write_text("".join(f"{tag}\n" for tag in sorted(known)), "utf-8")
