"""Scripts that use Ignite, Accelerate and timm in their usual ways, stopped and started again."""

import signal
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import (
    CosineAnnealingScheduler,
    EpochOutputStore,
    ParamGroupScheduler,
    PiecewiseLinear,
)
from ignite.metrics import Loss
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.doctor.support import descend
from tests.support import assert_identical, batches, joined, mlp

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


def start(folder, set_up, stop=None, epochs=4, lr=0.05):
    """Returns the weights, and what the script has noted. An epoch has four batches."""
    torch.manual_seed(0)
    model, data = mlp(), TensorDataset(*joined(batches()))
    run = SimpleNamespace(model=model, optimizer=torch.optim.SGD(model.parameters(), lr), noted=[])
    run.data, run.penalty = DataLoader(data, -(-len(data) // 4), shuffle=True), lambda batch: 0

    def step(engine, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1]) + run.penalty(batch)
        return {"loss": descend(loss, run.optimizer), "x": batch[0]}

    run.trainer = Engine(step)
    set_up(run)
    tb.AutoResume(folder).attach(run.trainer)
    if stop:
        run.trainer.on(Events.ITERATION_COMPLETED(once=stop))(Engine.terminate)
    run.trainer.run(run.data, max_epochs=epochs)
    return model.state_dict(), run.noted


def last_loss(run):
    run.trainer.on(Events.EPOCH_COMPLETED)(lambda e: run.noted.append(e.state.output["loss"]))


def last_batch(run):
    run.trainer.on(Events.EPOCH_COMPLETED)(
        lambda e: run.noted.append(e.state.batch[0].sum().item())
    )


def anchors(run):
    first, weights = [], list(run.model.parameters())

    @run.trainer.on(Events.STARTED)
    def remember():
        first[:] = [weight.detach().clone() for weight in weights]

    run.penalty = lambda _: sum((a - b).square().sum() for a, b in zip(first, weights, strict=True))


def output_store(run):
    EpochOutputStore(lambda output: output["loss"]).attach(run.trainer, "losses")
    run.trainer.on(Events.EPOCH_COMPLETED)(lambda e: run.noted.append(sum(e.state.losses)))


def by_language(run):
    languages, seen = ["en", "de", "fr", "it"], {}
    rows = [(*row, languages[at % 4]) for at, row in enumerate(run.data.dataset)]

    def count(batch):
        seen.update({name: seen.get(name, 0) + 1 for name in batch[2]})
        run.noted.append(sum(seen.values()))
        return 0

    run.data, run.penalty = DataLoader(rows, run.data.batch_size), count


def shortened(run):
    run.trainer.on(Events.EPOCH_COMPLETED(once=1))(lambda e: setattr(e.state, "max_epochs", 3))


def accelerated(run):
    loaders = pytest.importorskip("accelerate.data_loader")
    run.data = loaders.prepare_data_loader(run.data, num_processes=1, process_index=0)


@pytest.mark.parametrize(
    "set_up", [last_loss, last_batch, anchors, output_store, by_language, shortened, accelerated]
)
@pytest.mark.parametrize("stop", [6, 8])
def test_it_resumes_exactly_and_silently(set_up, stop, tmp_path):
    start(tmp_path / "parts", set_up, stop)
    assert_identical(start(tmp_path / "parts", set_up), start(tmp_path / "whole", set_up))


class Named(NamedTuple):
    loss: float
    x: torch.Tensor


@dataclass
class Fields:
    loss: float
    x: torch.Tensor


class Attributes(dict):
    __getattr__ = dict.__getitem__


def outputs_of_two_starts(directory, output_transform):
    outputs = []
    for _ in range(2):
        trainer = create_supervised_trainer(
            model := mlp(),
            torch.optim.SGD(model.parameters(), 0.1),
            F.cross_entropy,
            output_transform=output_transform,
        )
        tb.AutoResume(directory).attach(trainer)
        outputs.append(trainer.run(batches()).output)
    return outputs


def model_output(loss, x):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    return outputs.SequenceClassifierOutput(loss=loss, logits=x)


@pytest.mark.parametrize("number", [Tensor.item, Tensor.numpy, lambda loss: loss[None]])
@pytest.mark.parametrize("kind", [Named, Fields, SimpleNamespace, Attributes, model_output])
def test_an_output_of_the_scripts_own_class_comes_back_without_its_samples(kind, number, tmp_path):
    outputs = outputs_of_two_starts(
        tmp_path, lambda x, y, _, loss: kind(loss=number(loss.detach()), x=x)
    )
    assert type(outputs[1]) is type(outputs[0])
    assert outputs[1].loss == outputs[0].loss
    assert (outputs[1].logits if kind is model_output else outputs[1].x) is None


def test_a_tuple_of_numbers_in_the_output_comes_back_unless_it_is_a_sample(tmp_path):
    for _ in range(2):
        trainer = Engine(lambda _, b: {"terms": (1.0, 2.0, 3.0, 4.0), "x": tuple(b[0][0].tolist())})
        tb.AutoResume(tmp_path, extra={"model": mlp()}).attach(trainer)
        output = trainer.run(batches()).output
    assert output == {"terms": (1.0, 2.0, 3.0, 4.0), "x": None}


def test_an_output_whose_keys_are_members_of_an_enum_of_texts_comes_back(tmp_path):
    keys, outputs = Enum("Keys", {"LOSS": "loss"}, type=str), []
    for _ in range(2):
        trainer = Engine(lambda engine, batch: {keys.LOSS: batch})
        tb.AutoResume(tmp_path, extra={"model": mlp()}).attach(trainer)
        outputs.append(trainer.run([0.5]).output[keys.LOSS])
    assert outputs == [0.5, 0.5]


def rate_at_the_start(rule):
    def set_up(run):
        @run.trainer.on(Events.STARTED)
        def set_rate(engine):
            group = run.optimizer.param_groups[0]
            group["lr"] = rule(group["lr"], engine.state.iteration)

        run.trainer.on(Events.COMPLETED)(
            lambda: run.noted.append(run.optimizer.param_groups[0]["lr"])
        )

    return set_up


RULES = {
    "none": lambda rate, _: rate,
    "fixed": lambda *_: 0.01,
    "another": lambda *_: 0.02,
    "halved": lambda rate, _: rate / 2,
    "only at first": lambda rate, iteration: rate if iteration else 0.01,
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rate_that_a_handler_sets_at_the_start_is_no_edit(rule, tmp_path):
    set_up = rate_at_the_start(RULES[rule])
    for stop in (6, 8):
        start(tmp_path / "parts", set_up, stop)
    assert_identical(start(tmp_path / "parts", set_up), start(tmp_path / "whole", set_up))


@pytest.mark.parametrize("before", ["none", "fixed", "halved"])
def test_an_edit_to_that_handler_wins_and_is_reported_once(before, tmp_path):
    start(tmp_path, rate_at_the_start(RULES[before]), 6)
    with pytest.warns(
        UserWarning, match=r"lr of 'model' is .* 0.02 in the script \(the script won"
    ):
        start(tmp_path, rate_at_the_start(RULES["another"]), 10)
    assert start(tmp_path, rate_at_the_start(RULES["another"]))[1] == [0.02]


def test_a_finished_run_has_its_last_loss_and_no_sample(tmp_path):
    outputs = outputs_of_two_starts(tmp_path, lambda x, y, _, loss: (loss.item(), x))
    assert outputs[1] == (outputs[0][0], None)


def late_hook(run):
    def double(module, inputs, output):
        return 2 * output

    run.trainer.on(Events.EPOCH_COMPLETED(once=1))(lambda: run.model.register_forward_hook(double))


def centre(run):
    known, x = {}, run.data.dataset.tensors[0]
    run.trainer.on(Events.STARTED)(lambda: known.update(centre=run.model(x).detach().mean(0)))
    run.penalty = lambda batch: (run.model(batch[0]) - known["centre"]).square().mean()


def data_frame(run):
    history = pytest.importorskip("pandas").DataFrame(columns=["loss"])

    @run.trainer.on(Events.EPOCH_COMPLETED)
    def note(engine):
        history.loc[engine.state.epoch] = engine.state.output["loss"]


@pytest.mark.filterwarnings("always:A resumed run")
@pytest.mark.parametrize(
    ("set_up", "name"),
    [(late_hook, "'double'"), (data_frame, "'history'"), (centre, "'known.centre'")],
)
def test_what_does_not_come_back_is_named(set_up, name, tmp_path):
    start(tmp_path, set_up, 6)
    with pytest.warns(UserWarning, match=name):
        start(tmp_path, set_up)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_dict_that_goes_by_samples_is_named_and_not_stored(is_prepared, is_nested, tmp_path):
    def by_patient(run):
        names = [f"patient {number}" for number in range(len(run.data.dataset))]
        rows = [
            (*row, f"scans/{name}.png") for row, name in zip(run.data.dataset, names, strict=True)
        ]
        seen = dict.fromkeys(names if is_prepared else (), 0)
        holder = [seen] if is_nested else seen

        def count(batch):
            counts = holder[0] if is_nested else holder
            counts.update({file[6:-4]: counts.get(file[6:-4], 0) + 1 for file in batch[2]})
            return 0

        run.data, run.penalty = DataLoader(rows, run.data.batch_size), count

    start(tmp_path, by_patient, 6)
    assert not any(b"patient" in file.read_bytes() for file in tmp_path.glob("checkpoint-*"))
    with pytest.warns(UserWarning, match="'holder.*did not come back"):
        start(tmp_path, by_patient)


SCHEDULES = {
    "piecewise": lambda o, n: PiecewiseLinear(o, "lr", [(0, 0.0), (n, 0.1), (16, 0.0)]),
    "cycles": lambda o, n: CosineAnnealingScheduler(o, "lr", 0.1, 0.01, n, cycle_mult=1.5),
    "group": lambda o, n: ParamGroupScheduler([SCHEDULES["piecewise"](o, n)]),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_an_edited_schedule_of_ignites_is_as_if_it_had_been_there_all_along(schedule, tmp_path):
    def rates(folder, length, stop=None):
        def set_up(run):
            run.trainer.add_event_handler(Events.ITERATION_STARTED, schedule(run.optimizer, length))
            note = run.trainer.on(Events.ITERATION_COMPLETED)
            note(lambda: run.noted.append(run.optimizer.param_groups[0]["lr"]))

        return start(tmp_path / folder, set_up, stop)[1]

    rates("edited", 3, stop=6)
    with pytest.warns(UserWarning, match="has been edited"):
        assert rates("edited", 10)[6:] == rates("whole", 10)[6:]


def test_an_edited_rate_scales_one_that_the_script_has_lowered(tmp_path):
    def halving(run):
        @run.trainer.on(Events.EPOCH_COMPLETED)
        def halve():
            run.optimizer.param_groups[0]["lr"] /= 2
            run.noted.append(run.optimizer.param_groups[0]["lr"])

    start(tmp_path, halving, 6, lr=0.1)
    with pytest.warns(UserWarning, match="has been edited"):
        assert start(tmp_path, halving, lr=0.08)[1] == pytest.approx([0.05, 0.02, 0.01, 0.005])


def test_an_edit_to_a_scheduler_of_timms_is_reported(tmp_path):
    schedulers = pytest.importorskip("timm.scheduler")

    def with_length(length):
        def set_up(run):
            scheduler = schedulers.CosineLRScheduler(run.optimizer, length)
            run.trainer.on(Events.EPOCH_COMPLETED)(lambda e: scheduler.step(e.state.epoch))

        return set_up

    start(tmp_path, with_length(4), 6)
    with pytest.warns(UserWarning, match="t_initial of CosineLRScheduler is 4 in the checkpoint"):
        start(tmp_path, with_length(8))


def test_a_finished_run_has_the_metrics_of_an_evaluator_that_a_handler_runs(tmp_path):
    def validating(run):
        run.trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluators[-1].run(batches()))
        evaluators.append(tb.create_evaluator(run.model, {"loss": Loss(F.cross_entropy)}))

    evaluators = []
    start(tmp_path, validating)
    first = evaluators.pop().state.metrics["loss"]
    start(tmp_path, validating)
    assert evaluators[0].state.metrics == {"loss": first}


def test_earlier_batches_that_are_kept_as_lists_are_not_stored(tmp_path):
    def keeping(run):
        rows = []
        run.penalty = lambda batch: rows.append({"x": batch[0].tolist()}) or 0
        run.trainer.on(Events.ITERATION_COMPLETED(once=1))(lambda e: first.append(e.state.batch[0]))

    first = []
    start(tmp_path, keeping, 3)
    assert repr(first[0][0, 0].item()) not in repr(torch.load(max(tmp_path.glob("*.pt"))))


@pytest.mark.parametrize(
    ("end", "last"),
    [(lambda _: signal.raise_signal(15), 8), (Engine.terminate, 6)],
    ids=["signal", "terminate"],
)
def test_no_checkpoint_is_saved_inside_an_episode(end, last, tmp_path):
    def reinforce(folder, stop=None):
        torch.manual_seed(0)
        optimizer, terms = torch.optim.SGD((model := mlp()).parameters(), 0.1), []

        def act(engine, batch):
            policy = torch.distributions.Categorical(logits=model(batch[0]))
            terms.append(
                -(policy.log_prob(action := policy.sample()) * (action == batch[1])).mean()
            )

        @(trainer := Engine(act)).on(Events.EPOCH_COMPLETED)
        def learn():
            descend(sum(terms), optimizer)
            terms.clear()

        tb.AutoResume(tmp_path / folder, every=1).attach(trainer)
        if stop:
            trainer.on(Events.ITERATION_COMPLETED(once=stop))(end)
        with suppress(SystemExit):
            trainer.run(batches(), max_epochs=3)
        return model.state_dict(), trainer.state.iteration

    said = pytest.warns(UserWarning, match="saves nothing.*goes on after iteration 4")
    with said if end is Engine.terminate else nullcontext():
        assert reinforce("parts", stop=6)[1] == last
    assert_identical(reinforce("parts"), reinforce("whole"))


def test_a_handlers_update_is_not_waited_for_if_no_graph_is_held(tmp_path):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    trainer = Engine(lambda _, batch: F.cross_entropy(model(batch[0]), batch[1]).backward())
    trainer.on(Events.EPOCH_COMPLETED)(lambda: optimizer.step())
    tb.AutoResume(tmp_path, every=1, keep=9).attach(trainer)
    trainer.run(batches())
    assert len(list(tmp_path.glob("*.pt"))) == 4


def test_an_edit_to_a_weight_decay_that_a_handler_sets_wins_beside_a_scheduler(tmp_path):
    def decay(value):
        def set_up(run):
            tb.WarmupDecay().attach(run.trainer)
            group = lambda: run.optimizer.param_groups[0]  # noqa: E731
            run.trainer.on(Events.STARTED)(lambda: group().update(weight_decay=value))
            run.trainer.on(Events.COMPLETED)(lambda: run.noted.append(group()["weight_decay"]))

        return set_up

    start(tmp_path, decay(0.01), 6)
    with pytest.warns(UserWarning, match="weight_decay of 'model' is 0.01 in the checkpoint"):
        assert start(tmp_path, decay(0.1))[1][-1] == 0.1


def test_a_rate_whose_handler_is_removed_gives_way_to_the_optimizers_own(tmp_path):
    def without(run):
        group = lambda: run.optimizer.param_groups[0]  # noqa: E731
        run.trainer.on(Events.COMPLETED)(lambda: run.noted.append(group()["lr"]))

    start(tmp_path, rate_at_the_start(RULES["fixed"]), 6)
    with pytest.warns(UserWarning, match="0.01 in the checkpoint and 0.05 in the script"):
        assert start(tmp_path, without, 9)[1] == [0.05]
    assert start(tmp_path, without)[1] == [0.05]


def counts_set_at_the_start(run):
    run.trainer.on(Events.STARTED)(lambda engine: vars(engine.state).update(epoch=0, iteration=0))


def attributes_of_the_engine(run):
    run.trainer.best, run.trainer.epochs_seen = None, 0

    @run.trainer.on(Events.EPOCH_COMPLETED)
    def note(engine):
        engine.epochs_seen += 1
        engine.best = engine.best or {"bias": run.model[0].bias.detach()[:3].clone()}

    run.trainer.on(Events.COMPLETED)(lambda e: run.noted.extend([e.best, e.epochs_seen]))


def a_hydra_config(run):
    config = pytest.importorskip("omegaconf").OmegaConf.create({"loss": {"weights": [0.3, 1.0]}})
    config.decay = 0.9
    run.penalty = lambda batch: config.decay * config.loss.weights[0] * run.model(batch[0]).std()

    @run.trainer.on(Events.ITERATION_COMPLETED)
    def anneal():
        config.decay *= 0.99
        config.loss.weights[0] *= 0.9


@pytest.mark.parametrize("stop", [6, 8, 16])
@pytest.mark.parametrize(
    "set_up", [counts_set_at_the_start, attributes_of_the_engine, a_hydra_config]
)
def test_a_habit_of_public_scripts_resumes(set_up, stop, tmp_path):
    start(tmp_path / "cut", set_up, stop)
    assert_identical(start(tmp_path / "cut", set_up), start(tmp_path / "whole", set_up))


def test_an_iterator_that_a_handler_draws_from_is_named(tmp_path):
    def set_up(run):
        extra = iter(range(100))
        run.trainer.on(Events.ITERATION_STARTED)(lambda: next(extra))

    start(tmp_path, set_up, 6)
    with pytest.warns(UserWarning, match="'extra' did not come back"):
        start(tmp_path, set_up)


def in_stages(folder, lengths, crash=None, rate=0.05):
    """A crash is an iteration, and whether it comes in the step or after the epoch."""
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    scheduler, history = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []

    def step(engine, batch):
        if crash == (engine.state.iteration, "step"):
            raise ZeroDivisionError
        return descend(F.cross_entropy(model(batch[0]), batch[1]), optimizer)

    (trainer := Engine(step)).on(Events.STARTED)(
        lambda: optimizer.param_groups[0].update(weight_decay=rate)
    )

    @trainer.on(Events.EPOCH_COMPLETED)
    def note(engine):
        scheduler.step()
        history.append(engine.state.output)

    trainer.on(Events.EPOCH_COMPLETED)(lambda e: 1 / (crash != (e.state.iteration, "epoch")))
    tb.AutoResume(folder).attach(trainer)
    with suppress(ZeroDivisionError):
        for length in lengths:
            trainer.run(batches(), max_epochs=length)
    return model.state_dict(), history, optimizer.param_groups[0]["weight_decay"]


@pytest.mark.parametrize("lengths", [(5,), (2, 5)])
@pytest.mark.parametrize(
    "crashes", [[(12, "epoch")], [(12, "epoch"), (14, "step")], [(20, "epoch"), None]]
)
def test_what_the_handlers_of_an_epochs_end_hold_outlasts_each_restart(crashes, lengths, tmp_path):
    for crash in crashes:
        in_stages(tmp_path / "parts", lengths, crash)
    assert_identical(in_stages(tmp_path / "parts", lengths), in_stages(tmp_path / "whole", lengths))


def test_an_edit_to_a_handler_of_the_start_holds_in_a_later_run(tmp_path):
    in_stages(tmp_path, (2, 5), (12, "epoch"))
    with pytest.warns(UserWarning, match="the script won"):
        assert in_stages(tmp_path, (2, 5), rate=0.02)[2] == 0.02


def test_monais_random_transforms_go_on_without_workers(tmp_path):
    transforms = pytest.importorskip("monai.transforms")

    class Flipped(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return self.flip({"x": x[None]})["x"].as_tensor()[0], y

    def set_up(run):
        data = Flipped(*joined(batches()))
        data.flip = transforms.RandFlipd("x", 0.5).set_random_state(0)
        run.data = DataLoader(data, run.data.batch_size, shuffle=True)

    start(tmp_path / "parts", set_up, stop=6)
    assert_identical(start(tmp_path / "parts", set_up), start(tmp_path / "whole", set_up))
