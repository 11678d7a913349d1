import itertools
import weakref
from queue import Queue

import pytest
import torch
import torch.nn.functional as F
from ignite.metrics import Accuracy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.engine.test_batch_forms import WithLoss, as_dicts, boxes
from tests.engine.test_found_weights import LOSSES, padded, tagger, tokens
from tests.processes import on_ranks
from tests.support import (
    Apply,
    assert_identical,
    batches,
    gradients_of,
    joined,
    mlp,
    plain_loop,
    relative_error,
    sgd,
    values,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ignite_tb_ext")


def train(model, loss_fn, data, *handlers, **options):
    trainer = tb.create_trainer(model, sgd(model), loss_fn, **options)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run(data)
    return trainer


def reference(model, loss_fn, data):
    losses, _ = plain_loop(model, sgd(model), loss_fn, data)
    return model.state_dict(), losses


@pytest.mark.parametrize("size", [1, 2, 3, 100, "auto"])
@pytest.mark.parametrize("name", ["hidden cross-entropy", "sum over a mask", "by sample", "sum"])
def test_an_iteration_is_one_update_on_the_whole_batch(name, size, sink):
    loss_fn = LOSSES.get(name, lambda p, y: 0.1 * tokens(p, y, reduction="sum"))
    data, model = [joined(padded((3, 2, 2), seed=seed)) for seed in range(3)], tagger()
    handlers = tb.Microbatches(size), tb.LossLogger(sink, every=1)
    trainer = train(model, loss_fn, data, *handlers, reduction="sum" if name == "sum" else "mean")
    weights, losses = reference(tagger(), loss_fn, data)
    assert relative_error(model.state_dict(), weights) < 1e-12
    assert values(sink.scalars["train/loss"]) == pytest.approx(losses, rel=1e-12)
    assert trainer.state.output.item() == pytest.approx(losses[-1], rel=1e-12)
    assert trainer.state.step.inputs is data[-1][0]


@pytest.mark.parametrize("cache", [False, True])
def test_it_works_inside_gradient_accumulation(cache, sink):
    data, model = padded((5, 3, 4, 7, 2)), tagger()
    handlers = tb.Microbatches(2, gradient_cache=cache), tb.GradientAccumulation(3)
    train(model, tokens, data, *handlers, tb.LossLogger(sink, every=1))
    weights, losses = reference(tagger(), tokens, [joined(data[:3]), joined(data[3:])])
    assert relative_error(model.state_dict(), weights) < 1e-12
    assert values(sink.scalars["train/update_loss"]) == pytest.approx(losses, rel=1e-12)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("masters", [False, True])
def test_under_a_loss_scale_the_gradients_are_the_true_ones(masters, cache, device):
    model, data = mlp().to(device), batches((7,), device=device)
    precision = tb.MixedPrecision(init_scale=256, master_weights=masters)
    trainer = train(
        model, F.cross_entropy, data, tb.Microbatches(3, gradient_cache=cache), precision
    )
    _, (expected,) = plain_loop(plain := mlp().to(device), sgd(plain), F.cross_entropy, data)
    assert relative_error(gradients_of(trainer.state.step.parameters.items()), expected) < 1e-2


def test_metrics_and_terms_see_the_whole_batch(sink):
    model, (x, y) = WithLoss(), batches((8,))[0]
    expected = model(x, y)
    trainer = tb.create_trainer(model, sgd(model), output_transform=lambda x, y, p, _: (p, y))
    Accuracy().attach(trainer, "accuracy")
    tb.Microbatches(3).attach(trainer)
    tb.LossLogger(sink, every=1).attach(trainer)
    state = trainer.run(as_dicts([(x, y)]))
    torch.testing.assert_close(state.output, (expected["logits"], y))
    assert state.metrics["accuracy"] == (expected["logits"].argmax(1) == y).double().mean()
    assert values(sink.scalars["train/loss_terms/a"]) == pytest.approx([expected["a"].item()])


def test_lists_of_samples_are_cut_too():
    class Detector(nn.Linear):
        def forward(self, images, targets):
            seen.append([len(target["boxes"]) for target in targets])
            return {"loss": super().forward(torch.stack([x.mean((1, 2)) for x in images])).mean()}

    seen, images = [], [torch.rand(3, 4, width) for width in (4, 5, 6)]
    train(Detector(3, 1), None, [(tuple(images), tuple(boxes(0, 1, 2)))], tb.Microbatches(2))
    assert seen == [[0, 1], [2]]


@pytest.mark.parametrize("cache", [False, True])
def test_only_one_micro_batchs_activations_are_alive(cache):
    model, alive, most = mlp(), weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            if tensor.shape[1:] == (8,) and len(tensor) != 3:  # the hidden layer's, not a weight
                alive.add(self)
                most.append(sum(len(saved.tensor) for saved in alive))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        train(model, F.cross_entropy, batches((50,)), tb.Microbatches(5, gradient_cache=cache))
    assert max(most) <= 2 * 5 + 4


def test_batch_norm_is_never_left_with_one_sample():
    seen = []
    model = nn.Sequential(Apply(lambda x: seen.append(len(x)) or x), nn.BatchNorm1d(4), mlp())
    train(model, F.cross_entropy, batches((9,)), tb.Microbatches(4))
    assert seen == [4, 3, 2]


class Limited(nn.Module):
    """Runs out of memory above `limit` samples, once it has drawn and moved its statistics."""

    def __init__(self, limit, where="forward", after=0):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), *mlp())
        self.limit, self.where, self.calls = limit, where, iter(range(-after, 1000))
        self.hidden = torch.zeros(())

    def forward(self, x):
        def allocate(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        early = self.layers[:3](x)
        self.hidden = self.hidden + 1
        if next(self.calls) >= 0 and len(x) > self.limit:
            if self.where == "forward":
                allocate()
            early.register_hook(allocate)  # after the last layer has got its gradient
        return self.layers[3:](early)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("masters", [False, True])
def test_auto_ends_bit_for_bit_as_if_it_had_known_the_size(where, window, masters):
    def outcome(size, limit):
        model, splitter = Limited(limit, where), tb.Microbatches(size)
        handlers = [splitter, tb.GradientAccumulation(window), tb.SkipNonFinite()]
        handlers += [tb.MixedPrecision(torch.bfloat16, master_weights=True)] * masters
        # With a window, the first batch fits, and its gradient must survive the second's failure.
        trainer = train(model, F.cross_entropy, batches((4, 16, 16, 12)), *handlers)
        counts = tb.Run(trainer).handlers(tb.Network)[0].state_dict()
        return (
            splitter.current_size,
            model.state_dict(),
            model.hidden,
            counts,
            torch.get_rng_state(),
        )

    assert_identical(outcome("auto", 5), outcome(4, 100))


def test_auto_starts_over_when_a_later_micro_batch_fails():
    def outcome(size, limit, after):
        model, splitter = Limited(limit, after=after), tb.Microbatches(size)
        splitter.load_state_dict({"size": 8})
        train(model, F.cross_entropy, batches((16, 16)), splitter)
        return model.state_dict()

    assert_identical(outcome("auto", 5, after=1), outcome(4, 100, after=0))


@pytest.mark.parametrize("watcher", ["Doctor", "ActivationStats", "preflight"])
def test_no_observer_keeps_a_failed_attempts_activations_alive(watcher, sink):
    saved, alive = Queue(), Queue()  # a retry would restore lists

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.kept = torch.ones(())
            saved.queue.extend([weakref.ref(context.kept)] * (len(x) > 4))
            alive.queue.extend(kept() is not None for kept in saved.queue if len(x) <= 4)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient

    def tight(x):
        if len(x) > 4:
            raise torch.OutOfMemoryError
        return x

    model = nn.Sequential(nn.Linear(4, 4), Apply(Saving.apply), nn.ReLU(), Apply(tight), mlp())
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.Microbatches("auto").attach(trainer)
    if watcher == "preflight":
        tb.preflight(trainer, batches(), verbose=False)
    else:
        getattr(tb, watcher)(sink, every=1).attach(trainer)
        trainer.run(batches((8,)))
    assert set(alive.queue) == {False}
    assert watcher != "ActivationStats" or any("/activations/" in tag for tag in sink.scalars)


@pytest.mark.parametrize(("sizes", "after"), [((16, 16), 1), ((4, 16), 2)])
def test_a_retry_leaves_the_noise_scale_as_if_the_size_had_been_known(sizes, after):
    def outcome(size, limit):
        model, splitter, sink = Limited(limit, after=after), tb.Microbatches(size), tb.MemorySink()
        splitter.load_state_dict({"size": 8})
        noise = tb.GradientNoiseScale(sink, every=1)
        handlers = splitter, tb.GradientAccumulation(2), noise
        train(model, F.cross_entropy, batches(sizes), *handlers)
        return values(sink.scalars["model/gradient_noise/variance"])

    assert outcome("auto", 5) == pytest.approx(outcome(4, 100))


def test_predictions_survive_an_output_that_is_written_into_the_same_memory():
    class Reusing(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return buffer.copy_(x).detach()

        @staticmethod
        def backward(context, gradient):
            return gradient

    buffer, data = torch.zeros(2, 3), batches((8,))
    model = nn.Sequential(mlp(), Apply(Reusing.apply))
    options = {"output_transform": lambda x, y, prediction, loss: prediction}
    trainer = train(model, F.cross_entropy, data, tb.Microbatches(2), **options)
    torch.testing.assert_close(trainer.state.output, mlp()(data[0][0]))


def test_auto_knows_the_cpu_allocators_own_error_and_lets_others_through():
    def greedy(x):
        torch.empty(2**60 if len(x) > 2 else 1, dtype=torch.uint8)
        return x

    splitter = tb.Microbatches("auto")
    train(nn.Sequential(Apply(greedy), mlp()), F.cross_entropy, batches((7,)), splitter)
    assert splitter.current_size == 2
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        train(mlp(5), F.cross_entropy, batches(), tb.Microbatches("auto"))
    model = Limited(0)
    model.layers[0] = nn.Identity()  # batch norm would refuse one sample first
    with pytest.raises(torch.OutOfMemoryError):
        train(model, F.cross_entropy, batches(), tb.Microbatches("auto"))


def test_a_restart_remembers_the_size(tmp_path):
    def run(epochs):
        model, splitter, seen = Limited(5), tb.Microbatches("auto"), []
        model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        splitter.attach(trainer)
        tb.AutoResume(tmp_path).attach(trainer)
        trainer.run(batches((16,)), max_epochs=epochs)
        return seen

    assert (run(1), run(2)) == ([16, 8, 4, 4, 4, 4], [4, 4, 4, 4])


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp(dtype=torch.float64)
        self.scale = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))

    def forward(self, x):
        views = F.normalize(self.encoder(x), dim=1), F.normalize(self.encoder(x.flip(1)), dim=1)
        return {"views": views, "scale": self.scale.exp()}


def contrastive(output, _):
    one, other = output["views"]
    return F.cross_entropy(output["scale"] * one @ other.T, torch.arange(len(one)))


def dice(output, y):
    chance = output["views"][0][:, 0].sigmoid()
    return 1 - 2 * (chance * (y > 0)).sum() / (chance + (y > 0)).sum()


def cox(output, y):
    risk = output["views"][0][:, 0][y.argsort(stable=True)]
    return (risk.logcumsumexp(0) - risk).mean()


@pytest.mark.parametrize("loss_fn", [contrastive, dice, cox])
@pytest.mark.parametrize("size", [1, 3, 4])
def test_the_gradient_cache_is_exact_for_a_loss_that_mixes_samples(loss_fn, size):
    data, (cached, split) = batches((10, 9, 3), torch.float64), (Twins(), Twins())
    train(cached, loss_fn, data, tb.Microbatches(size, gradient_cache=True))
    train(split, loss_fn, data, tb.Microbatches(size))
    expected, _ = reference(Twins(), loss_fn, data)
    assert relative_error(cached.state_dict(), expected) < 1e-12
    assert relative_error(split.state_dict(), expected) < 1e-12  # it has turned the cache on


def test_the_second_pass_repeats_dropout_and_buffers_move_once(device):
    def make():
        model = Twins()
        model.encoder.insert(1, nn.Dropout(0.5))
        nn.utils.parametrizations.spectral_norm(model.encoder[0])
        return model.float().to(device)

    def with_all_graphs(model, x):
        parts = [model(part) for part in x.split([4, 4, 2] if len(x) == 10 else [4, 3, 2])]
        views = [torch.cat(column) for column in zip(*(p["views"] for p in parts), strict=True)]
        return {"views": views, "scale": parts[0]["scale"]}

    def loss_fn(output, _):
        one, other = output["views"]
        return (output["scale"] * one @ other.T).logsumexp(1).mean() + torch.rand(())

    data, cache = batches((10, 9), device=device), tb.Microbatches(4, gradient_cache=True)
    train(cached := make(), loss_fn, data, cache)
    after = torch.get_rng_state()
    train(plain := make(), loss_fn, data, model_fn=with_all_graphs)
    assert relative_error(cached.state_dict(), plain.state_dict()) < 1e-6
    assert torch.equal(after, torch.get_rng_state())


def test_a_penalty_sees_the_whole_output_under_the_cache():
    def penalty(model, output):
        return output["views"][0].mean(0).square().sum() + model.scale.square()

    data, model, plain = batches((10,), torch.float64), Twins(), Twins()
    regularizer = tb.Regularizer(lambda step: penalty(model, step.output))
    train(model, cox, data, tb.Microbatches(3, gradient_cache=True), regularizer)
    expected, _ = reference(plain, lambda out, y: cox(out, y) + penalty(plain, out), data)
    assert relative_error(model.state_dict(), expected) < 1e-12


def own_generator(counts=itertools.count()):  # noqa: B008
    return Apply(lambda x: x + next(counts))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: nn.BatchNorm1d(3), "batch norm '1'.*GroupNorm"),
        (lambda: Apply(lambda z: z @ z.T), r"shape \[4, 4\] and belongs to them all"),
        (lambda: Apply(lambda z: torch.cat([z, z])), r"shape \[8, 3\]"),
        (lambda: Apply(lambda z: (z, z.mean())), r"shape \[\]"),
        (own_generator, "other outputs the second time"),
    ],
)
def test_the_cache_refuses_what_it_cannot_get_right(last, message):
    model = nn.Sequential(mlp(), last())
    with pytest.raises((ValueError, RuntimeError), match=message):
        train(model, lambda p, y: p.mean(), batches(), tb.Microbatches(4, gradient_cache=True))
    assert_identical(model[0], mlp())


def test_other_set_ups_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="pass loss_fn"):
        train(WithLoss(), None, batches(), tb.Microbatches(4, gradient_cache=True))
    with pytest.raises(ValueError, match=r"8 samples cannot be cut.*shape \[5\]"):
        train(mlp(), F.cross_entropy, [(torch.ones(8, 4), torch.ones(5))], tb.Microbatches(4))
    with pytest.raises(ValueError, match="LSTM takes that for time"):
        train(nn.LSTM(4, 4), F.mse_loss, [(torch.ones(6, 2, 4),) * 2], tb.Microbatches(3))
    nets = mlp(2, 4), mlp(4, 1)
    tb.Microbatches(2).attach(gan := tb.create_gan_trainer(*nets, *map(sgd, nets), latent_dim=2))
    with pytest.raises(RuntimeError, match="GradientAccumulation"):
        gan.run(batches())
    with pytest.raises(ValueError, match="'auto'"):
        tb.Microbatches("largest")


def test_the_noise_scale_is_that_of_accumulation(sink):
    data, other = batches((4,) * 6, torch.float64), tb.MemorySink()
    whole = [joined(data[:3]), joined(data[3:])]
    for given, handler, to in (
        (data, tb.GradientAccumulation(3), sink),
        (whole, tb.Microbatches(4), other),
    ):
        train(
            mlp(dtype=torch.float64),
            F.cross_entropy,
            given,
            handler,
            tb.GradientNoiseScale(to, every=1),
        )
    tag = "model/gradient_noise/variance"
    assert values(other.scalars[tag]) == pytest.approx(values(sink.scalars[tag]))


def on_two_ranks(rank, folder):
    data = padded((7, 3, 2, 5))
    expected, _ = reference(tagger(), tokens, [joined(data[:2]), joined(data[2:])])

    def tight(x):
        if rank == 0 and len(x) > 2:
            raise torch.OutOfMemoryError
        return x

    def sharded(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    for wrap, size, cache in (
        (DistributedDataParallel, 2, False),
        (DistributedDataParallel, 2, True),
        (DistributedDataParallel, "auto", False),
        (DistributedDataParallel, "auto", True),
        (lambda model: DistributedDataParallel(model, static_graph=True), 3, False),
        (sharded, 3, False),
        (sharded, 3, True),
    ):
        model = tagger()
        model.register_buffer("marker", torch.zeros(()))  # which DDP broadcasts
        if size == "auto":
            model.register_forward_pre_hook(lambda _, inputs: tight(*inputs))
        train(wrap(model), tokens, data[rank::2], tb.Microbatches(size, gradient_cache=cache))
        found = {n: getattr(p, "full_tensor", p.detach)() for n, p in model.named_parameters()}
        assert relative_error(found, expected) < 1e-12, (wrap, size, cache)
    # On rank 0 alone, a micro-batch has as many samples as the model has outputs.
    model, plain, uneven = sharded(mlp()), mlp(), batches((9, 6))
    train(model, F.cross_entropy, [uneven[rank]], tb.Microbatches(3, gradient_cache=True))
    found = {name: weight.full_tensor() for name, weight in model.named_parameters()}
    assert relative_error(found, reference(plain, F.cross_entropy, [joined(uneven)])[0]) < 1e-6
    with pytest.raises(ValueError, match="Pass a number"):
        train(sharded(tagger()), tokens, data[rank::2], tb.Microbatches("auto"))


@pytest.mark.slow
def test_ranks_may_differ_in_their_batches_and_their_memory(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]


def test_a_count_of_the_whole_batchs_items_makes_a_sum():
    class Model(nn.Linear):
        def forward(self, x, labels, num_items_in_batch):
            total = F.cross_entropy(super().forward(x), labels, reduction="sum")
            return total / num_items_in_batch

    (x, y), model = batches()[0], Model(4, 3)
    (wanted,) = torch.autograd.grad(model(x, y, 8), model.weight)
    train(model, None, [{"x": x, "labels": y, "num_items_in_batch": 8}], tb.Microbatches(3))
    torch.testing.assert_close(model.weight.grad, wanted)


def test_a_restart_remembers_that_the_loss_needs_the_cache(tmp_path):
    data, passes = batches((10, 9, 6), torch.float64), []
    train(Twins(), contrastive, data[:1], first := tb.Microbatches(3))
    (second := tb.Microbatches(3)).load_state_dict(first.state_dict())
    trainer = tb.create_trainer(model := Twins(), sgd(model), contrastive)
    second.attach(trainer)
    trainer.on(tb.StepEvents.STEP_STARTED)(lambda: passes.append(1))
    trainer.run(data)
    assert len(passes) == 3


def test_no_part_has_one_sample_for_squeeze_to_take_apart():
    def loss_fn(p, y):
        return F.binary_cross_entropy_with_logits(p.squeeze(), y)

    model, x, y = nn.Linear(4, 1), torch.randn(17, 4), torch.rand(17).round()
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0), loss_fn)
    tb.Microbatches(8).attach(trainer)
    assert trainer.run([(x, y)]).output.item() == pytest.approx(loss_fn(model(x), y).item())


def test_a_model_that_carries_a_hidden_state_is_not_split():
    class Recurrent(nn.GRUCell):
        def reset(self):
            self.hidden = None

        def forward(self, x):
            output = super().forward(x, self.hidden)
            self.hidden = output.detach()
            return output

    model = Recurrent(4, 3)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    for handler in (tb.ResetState(), tb.Microbatches(4)):
        handler.attach(trainer)
    assert trainer.run(batches([4])).iteration == 1
    with pytest.raises(ValueError, match="hidden state"):
        trainer.run(batches([8]))
