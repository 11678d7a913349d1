"""Tokens, FLOP/s and MFU. Rates are compared with one another, so nothing depends on the clock."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.engine.unchanged import scripts
from tests.processes import on_ranks
from tests.support import Kill, assert_identical, batches, mlp, sgd, values

PAD = 0
LOSSES = {
    "ignored": lambda p, y: F.cross_entropy(p.transpose(1, 2), y, ignore_index=PAD),
    "summed": lambda p, y: F.cross_entropy(
        p.flatten(0, 1), y.flatten(), ignore_index=PAD, reduction="sum"
    ),
    "masked": lambda p, y: (
        (F.cross_entropy(p.transpose(1, 2), y, reduction="none") * (y != PAD)).sum()
        / (y != PAD).sum()
    ),
    "chunks": lambda p, y: sum(
        F.cross_entropy(a.flatten(0, 1), b.flatten(), ignore_index=PAD, reduction="sum")
        for a, b in zip(p.chunk(2, 1), y.chunk(2, 1), strict=True)
    ),
}


def text(seed=0):
    return list(
        map(tuple, torch.randint(5, (8, 2, 3, 6), generator=torch.Generator().manual_seed(seed)))
    )


def tokens(data):
    return sum(int((y != PAD).sum()) for _, y in data)


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))


def ratio(sink, tag, at=-1):
    return (
        values(sink.scalars[f"throughput/{tag}"])[at]
        / values(sink.scalars["throughput/samples_per_second"])[at]
    )


@pytest.mark.parametrize("make", [tb.create_trainer, create_supervised_trainer])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("window", [1, 3])
def test_tokens_are_those_that_the_loss_counts(make, loss, window, sink):
    trainer = make(model := language_model(), sgd(model), LOSSES[loss])
    tb.GradientAccumulation(window).attach(trainer)
    tb.Throughput(sink, every=4).attach(trainer)
    trainer.run(data := text())
    assert sink.scalars["throughput/tokens_seen"] == [(4, tokens(data[:4])), (8, tokens(data))]
    assert ratio(sink, "tokens_per_second") == pytest.approx(tokens(data[4:]) / 12)


def test_tokens_that_are_stacked_once_for_each_head_count_once(sink):
    def loss_fn(scores, y):
        return LOSSES["ignored"](torch.cat([scores, 2 * scores]), torch.cat([y, y]))

    trainer = tb.create_trainer(model := language_model(), sgd(model), loss_fn)
    tb.Throughput(sink, every=8).attach(trainer)
    trainer.run(data := text())
    assert sink.scalars["throughput/tokens_seen"] == [(8, tokens(data))]


def test_a_classifier_of_texts_has_no_tokens(sink):
    model = nn.Sequential(nn.EmbeddingBag(5, 4), nn.Linear(4, 5))
    tb.Throughput(sink, every=4).attach(
        trainer := tb.create_trainer(model, sgd(model), F.cross_entropy)
    )
    trainer.run([(x, y[:, 0]) for x, y in text()])
    assert not [tag for tag in sink.scalars if "tokens" in tag]


def test_the_count_of_tokens_goes_on_after_a_restart(sink, tmp_path):
    def run(crash_at):
        trainer = tb.create_trainer(model := language_model(), sgd(model), LOSSES["ignored"])
        tb.Throughput(sink, every=8).attach(trainer)
        tb.AutoResume(tmp_path, every=3).attach(trainer)

        @trainer.on(Events.ITERATION_STARTED(once=crash_at))
        def crash():
            raise Kill

        trainer.run(text())

    with pytest.raises(Kill):
        run(5)
    run(99)
    assert sink.scalars["throughput/tokens_seen"] == [(8, tokens(text()))]
    assert ratio(sink, "tokens_per_second") == pytest.approx(tokens(text()[3:]) / 15)


# Each layer has a product for its output and one for its weight's gradient, and all but the first
# have one for their input's.
MLP_FLOPS = 2 * (2 * 4 * 8 + 3 * 8 * 3)


@pytest.mark.parametrize("make", [tb.create_trainer, create_supervised_trainer])
def test_flops_are_those_of_the_matrix_products_and_mfu_is_their_share(make, sink):
    trainer = make(model := mlp(), sgd(model), F.cross_entropy)
    tb.Monitor(sink, loss_every=2, peak_flops=1e9).attach(trainer)
    trainer.run(batches())
    assert (
        ratio(sink, "flops_per_second", 0)
        == ratio(sink, "flops_per_second")
        == pytest.approx(MLP_FLOPS)
    )
    assert ratio(sink, "mfu") == pytest.approx(MLP_FLOPS / 1e9)


def test_a_gans_flops_are_those_that_torch_counts_in_its_step(sink):
    data = scripts.data([4] * 2, torch.float32)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        scripts.in_plain_loop(scripts.dcgan(torch.float32), data[:1])
    watched = scripts.with_handlers(
        scripts.dcgan(torch.float32), data, tb.Throughput(sink, every=1)
    )
    assert ratio(sink, "flops_per_second") == pytest.approx(counter.get_total_flops() / 4)
    assert_identical(watched, scripts.in_plain_loop(scripts.dcgan(torch.float32), data))


def test_a_step_that_calls_no_model_as_a_whole_gets_no_mfu_and_says_so(sink):
    optimizer = sgd(model := mlp())

    def step(engine, batch):
        F.cross_entropy(model.forward(batch[0]), batch[1]).backward()
        optimizer.step()

    tb.Throughput(sink, every=2, peak_flops=1e9).attach(trainer := Engine(step))
    with pytest.warns(UserWarning, match="no MFU"):
        trainer.run(batches())
    assert "throughput/mfu" not in sink.scalars


def on_two_ranks(rank, folder):
    model, sink = DistributedDataParallel(language_model()), tb.MemorySink()
    trainer = tb.create_trainer(model, sgd(model), LOSSES["ignored"])
    tb.Throughput(sink, every=4, peak_flops=1e9).attach(trainer)
    trainer.run(text(rank))
    if rank == 0:
        assert values(sink.scalars["throughput/tokens_seen"])[-1] == tokens(text(0) + text(1))
        assert ratio(sink, "flops_per_second") == pytest.approx(flops := 6 * 2 * 3 * 4 * 5)
        assert ratio(sink, "mfu") == pytest.approx(flops / 2e9)


@pytest.mark.slow
def test_the_ranks_are_added_up(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]


def test_flops_are_counted_again_when_layers_thaw(sink):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    first = next(model.parameters()).requires_grad_(False)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: first.requires_grad_(True))
    tb.Throughput(sink, every=2).attach(trainer)
    trainer.run(batches(), max_epochs=2)
    assert ratio(sink, "flops_per_second", 0) == pytest.approx(MLP_FLOPS - 2 * first.numel())
    assert ratio(sink, "flops_per_second") == pytest.approx(MLP_FLOPS)


def test_the_doctors_own_calls_of_the_model_are_no_flops_of_the_step(sink):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    tb.Doctor(every=2).attach(trainer)
    tb.Throughput(sink, every=2).attach(trainer)
    trainer.run(batches())
    assert ratio(sink, "flops_per_second", 0) == pytest.approx(MLP_FLOPS)


def test_a_texts_several_labels_are_no_tokens(sink):
    def loss_fn(scores, y):
        return F.binary_cross_entropy_with_logits(scores, y.float())

    trainer = tb.create_trainer(model := nn.EmbeddingBag(20, 3), sgd(model), loss_fn)
    tb.Throughput(sink, every=2, flops=False).attach(trainer)
    trainer.run([(torch.randint(20, (8, 50)), torch.randint(2, (8, 3)))] * 4)
    assert sink.scalars
    assert "throughput/tokens_seen" not in sink.scalars


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0].flatten(1)


@pytest.mark.parametrize(
    ("make", "forward"),
    [
        (lambda: nn.Conv1d(6, 6, 3, groups=6), 2 * 6 * 3 * 8),
        (lambda: nn.ConvTranspose1d(6, 6, 3, groups=2), 2 * 6 * 3 * 3 * 10),
        (lambda: Recurrent(10, 4, batch_first=True), 2 * 16 * (10 + 4) * 6),
    ],
)
def test_grouped_convolutions_and_lstms_cost_three_forward_passes(make, forward, sink):
    model = nn.Sequential(nn.BatchNorm1d(6), make(), nn.Flatten())
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.Throughput(sink, every=2).attach(trainer)
    trainer.run([(torch.randn(2, 6, 10), torch.arange(2))] * 2)
    assert ratio(sink, "flops_per_second") == pytest.approx(3 * forward, rel=0.02)
    assert torch.backends.mkldnn.enabled


def test_the_start_and_the_end_of_an_answer_are_no_tokens(sink):
    class Span(nn.Embedding):
        def forward(self, ids, start, end):
            scores = super().forward(ids)
            return F.cross_entropy(scores[..., 0], start) + F.cross_entropy(scores[..., 1], end)

    trainer = tb.create_trainer(model := Span(5, 2), sgd(model))
    tb.Throughput(sink, every=1, flops=False).attach(trainer)
    trainer.run(
        [{"ids": torch.randint(5, (3, 16)), "start": torch.arange(3), "end": torch.arange(3)}]
    )
    assert [tag for tag in sink.scalars if "per_second" in tag] == ["throughput/samples_per_second"]
