import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import EMAHandler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from tests.processes import on_ranks
from tests.support import Kill, assert_identical, steps, values

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")
ENGINES = [tb.create_trainer, create_supervised_trainer]
X = torch.randn(800, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] - X[:, 1:2] + 0.1 * X[:, 2:3] ** 2


class Script:
    """400 iterations, with dropout, shuffling and a scheduler.

    Args:
        damage: The iteration at which a weight becomes NaN, the first time that it is reached.
        bad: The iterations whose batches are corrupt, every time.
    """

    def __init__(self, folder, make=tb.create_trainer, damage=None, bad=(), rate=0.02, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.05), nn.Linear(16, 1))
        self.model = model = options.get("wrap", lambda model: model)(model)
        optimizer = torch.optim.SGD(model.parameters(), rate, 0.5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        self.trainer = trainer = make(model, optimizer, F.mse_loss)
        self.events, self.folder = [], folder
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
        mark, crash_at = folder / f"damaged-{os.getpid()}", options.get("crash_at")

        @trainer.on(Events.ITERATION_STARTED)
        def faults():
            if trainer.state.iteration == crash_at:
                raise Kill
            if trainer.state.iteration in bad:
                trainer.state.batch = [trainer.state.batch[0] * 1e4, trainer.state.batch[1]]
            if trainer.state.iteration == damage and not mark.exists():
                mark.touch()
                next(model.parameters()).data[0, 0] = torch.nan

        tb.AutoResume(folder / "saved", every=options.get("every", 20), keep=1).attach(trainer)
        self.recover = tb.Recover(on_event=self.events.append, tries=options.get("tries", 10))
        if options.get("recovers", True):
            self.recover.attach(trainer)

    def run(self, *handlers):
        for handler in handlers:
            handler.attach(self.trainer)
        self.trainer.run(DataLoader(TensorDataset(X, Y), 8, shuffle=True), max_epochs=4)
        return self.model

    @property
    def codes(self):
        return [event.code for event in self.events]

    @property
    def loss(self):
        return F.mse_loss(self.model.eval()(X), Y).item()


def clean(folder, **options):
    (script := Script(folder / "clean", recovers=False, **options)).run()
    return script


@pytest.mark.parametrize("damage", [50, 250])
def test_a_retry_has_the_data_that_the_script_had_set_by_then(damage, tmp_path):
    def trained(folder, **options):
        script = Script(folder, **options)
        later = DataLoader(TensorDataset(X, Y / 2), 8, shuffle=True)

        @script.trainer.on(Events.EPOCH_STARTED)
        def switch(engine):
            if engine.state.epoch > 1:
                engine.set_data(later)

        script.run()
        return script

    healed = trained(tmp_path, damage=damage)
    assert healed.codes[0] == "rollback"
    assert_identical(healed.model, trained(tmp_path / "clean", recovers=False).model)


@pytest.mark.parametrize("make", ENGINES)
def test_a_healthy_run_is_left_as_it_is(make, tmp_path):
    assert_identical((script := Script(tmp_path, make)).run(), clean(tmp_path).model)
    assert script.events == []
    assert len(list((tmp_path / "saved").glob("*.pt"))) <= 3


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize(
    ("damage", "every"), [(3, 20), (130, 20), (201, 100), (260, 1000), (397, 20)]
)
@pytest.mark.matrix
def test_after_a_fault_that_does_not_recur_the_run_is_the_clean_one(
    make, damage, every, tmp_path, caplog
):
    script = Script(tmp_path, make, damage, every=every)
    completed = script.trainer.state.completed = []
    script.trainer.on(Events.COMPLETED)(lambda: completed.append(1))
    with tb.TensorBoardSink(tmp_path / "logs") as sink:
        model = script.run(tb.LossLogger(sink, every=5))

    assert_identical(model, clean(tmp_path).model)
    assert (script.codes, completed, caplog.text) == (["rollback", "recovered"], [1], "")
    logs = tb.read_run(tmp_path / "logs")
    assert steps(logs.scalars["train/loss"]) == list(range(5, 401, 5))
    assert torch.tensor(values(logs.scalars["train/loss"])).isfinite().all()
    assert "unchanged" in logs.texts["recover"][-1][1]


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize("bad", [[150], range(150, 190)], ids=["batch", "stretch"])
@pytest.mark.matrix
def test_batches_that_ruin_it_every_time_are_skipped(make, bad, tmp_path):
    script = Script(tmp_path, make, bad=bad)
    script.run()
    assert script.codes == ["rollback", "rollback", "recovered"]
    assert "without the updates" in str(script.events[-1])
    skipped = tb.Run(script.trainer).handlers(tb.Network)[0].skipped_updates
    assert len(bad) <= skipped <= len(bad) + 3
    assert script.loss < 1.5 * clean(tmp_path).loss


def test_a_second_bad_batch_is_skipped_too_and_nothing_after_it(tmp_path):
    script = Script(tmp_path, bad=[130, 190])

    @script.trainer.on(Events.ITERATION_STARTED)
    def new_task(trainer):
        trainer.state.batch[1] += 0.5 * (trainer.state.iteration > 240)

    script.run()
    assert script.codes == ["rollback"] * 3 + ["recovered"]
    assert tb.Run(script.trainer).handlers(tb.Network)[0].skipped_updates <= 6
    assert F.mse_loss(script.model.eval()(X), Y + 0.5) < 0.05


def test_dropping_all_that_is_left_of_a_run_is_no_remedy(tmp_path):
    script = Script(tmp_path, bad=range(340, 999), tries=2, every=300)
    with pytest.raises(RuntimeError, match="does not come down while the updates are dropped"):
        script.run()
    assert script.codes == ["rollback", "rollback", "gave_up"]


def test_a_step_that_accumulates_by_itself_goes_on_to_a_lower_rate(tmp_path):
    make = partial(create_supervised_trainer, gradient_accumulation_steps=2)
    (script := Script(tmp_path, make, rate=2.0, every=1000)).run()
    [remedy] = script.recover.journal.adopted
    assert_identical(script.model, clean(tmp_path, make=make, rate=2.0 * remedy.rate).model)


def test_each_of_two_optimizers_gets_the_lower_rate_between_their_schedulers(tmp_path):
    def trained(folder, rate, *handlers):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        optimizers = [torch.optim.SGD(model[at].parameters(), rate, 0.5) for at in (0, 2)]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.999) for o in optimizers]

        def step(engine, batch):
            model.zero_grad()
            (loss := F.mse_loss(model(batch[0]), batch[1])).backward()
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
            return loss.item()

        trainer = Engine(step)
        tb.StepEventsAdapter(model, optimizers).attach(trainer)
        for handler in (tb.AutoResume(folder, every=1000), *handlers):
            handler.attach(trainer)
        trainer.run(list(zip(X.split(8), Y.split(8), strict=True)), max_epochs=3)
        return model

    healed = trained(tmp_path, 2.0, recover := tb.Recover(on_event=lambda event: None))
    [remedy] = recover.journal.adopted
    assert_identical(healed, trained(tmp_path / "clean", 2.0 * remedy.rate))


class Scaled(TensorDataset):
    scale = 1.0

    def __getitem__(self, index):
        return [self.scale * part for part in super().__getitem__(index)]


def in_two_stages(script):
    data = DataLoader(Scaled(X, Y), 8, shuffle=True)
    script.model[0].requires_grad_(False)
    script.trainer.run(data, max_epochs=1)
    script.model[0].requires_grad_(True)
    tb.Run(script.trainer).handlers(tb.Network)[0].optimizers[0].param_groups[0]["lr"] = 0.003
    data.dataset.scale = 1 + torch.rand(()).item()
    (average := tb.EMA(0.9)).attach(script.trainer)
    script.trainer.run(data, max_epochs=3)
    return script.model, average.model


@pytest.mark.parametrize(("damage", "crash_at"), [(101, None), (160, None), (160, 140), (240, 215)])
def test_what_the_script_changes_between_two_runs_stays(damage, crash_at, tmp_path):
    if crash_at:
        with pytest.raises(Kill):
            in_two_stages(Script(tmp_path, every=1000, crash_at=crash_at))
    healed = in_two_stages(script := Script(tmp_path, damage=damage, every=1000))
    assert script.codes == ["rollback", "recovered"]
    assert_identical(healed, in_two_stages(Script(tmp_path / "clean", recovers=False)))


def test_it_gives_up_sooner_than_undo_what_the_script_has_changed(tmp_path):
    script = Script(tmp_path, rate=2.0, every=1000)
    data = list(zip(X.split(8), Y.split(8), strict=True))[:4]
    script.trainer.run(data)
    with pytest.raises(RuntimeError, match="before this call of run"):
        script.trainer.run(data, 9)
    assert [file.name for file in tmp_path.glob("saved/*.pt")] == ["checkpoint-000000004.pt"]


def test_a_huge_weight_that_no_loss_shows_is_undone(tmp_path):
    script = Script(tmp_path)

    @script.trainer.on(Events.ITERATION_STARTED(once=110))
    def harm():
        if not (tmp_path / "mark").exists():
            (tmp_path / "mark").touch()
            script.model[0].bias.data[0] = -1e36

    assert_identical(script.run(), clean(tmp_path).model)
    assert script.codes == ["rollback", "recovered"]


@pytest.mark.slow
def test_a_rate_that_is_too_high_is_halved_until_it_works(tmp_path, sink):
    script = Script(tmp_path, rate=2.0)
    script.run(tb.HyperparameterLogger(sink, every=400))
    [remedy] = script.recover.journal.adopted
    assert script.codes[-1] == "recovered"
    assert_identical(script.model, clean(tmp_path, rate=2.0 * remedy.rate).model)
    assert values(sink.scalars["model/hyperparameters/lr"])[-1] == pytest.approx(
        2 * remedy.rate * 0.999**399
    )


@pytest.mark.parametrize("fault", [{"bad": range(150, 170)}, {"rate": 2.0}], ids=["skip", "rate"])
@pytest.mark.parametrize("crash_at", [pytest.param(178, marks=pytest.mark.slow), 390])
@pytest.mark.slow
def test_a_later_restart_repeats_the_remedy(fault, crash_at, tmp_path):
    with pytest.raises(Kill):
        Script(tmp_path, crash_at=crash_at, **fault).run()
    assert_identical(Script(tmp_path, **fault).run(), Script(tmp_path / "whole", **fault).run())


def test_when_the_tries_are_spent_it_stops_at_the_good_checkpoint(tmp_path):
    script = Script(tmp_path, bad=range(150, 999), tries=1)
    with (
        pytest.raises(RuntimeError, match=r"(?s)None of 1 remedies.*iteration 140.*non_finite"),
        pytest.warns(UserWarning, match="Doctor|could not save"),
    ):
        script.run(tb.Doctor())
    assert script.codes == ["rollback", "gave_up"]
    newest = max((tmp_path / "saved").glob("*.pt"))
    assert newest.name == "checkpoint-000000140.pt"
    assert all(weight.isfinite().all() for weight in torch.load(newest)["models"]["model"].values())


def test_a_finite_weight_that_leaves_no_gradient_finite_is_undone(tmp_path):
    class Root(nn.Module):
        """With an offset of 0, the output is the same, and the gradient is NaN."""

        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.ones(()))

        def forward(self, x):
            return x + 0 * (0 * x + self.offset).sqrt()

    def run(folder, damage):
        script = Script(folder, wrap=lambda model: model.append(Root()))

        @script.trainer.on(Events.ITERATION_STARTED(once=damage))
        def harm():
            if not (folder / "mark").exists():
                (folder / "mark").touch()
                script.model[-1].offset.zero_()

        script.run(tb.SkipSpikes())
        return script

    damaged = run(tmp_path / "damaged", 130)
    assert damaged.codes == ["rollback", "recovered"]
    assert_identical(damaged.model, run(tmp_path / "sound", 999).model)


@pytest.mark.parametrize("make", ENGINES)
@pytest.mark.parametrize("skipper", [partial(tb.MixedPrecision, init_scale=256), tb.SkipNonFinite])
@pytest.mark.matrix
def test_it_acts_before_a_handler_that_skips_updates_gives_up(make, skipper, tmp_path):
    healed = (script := Script(tmp_path, make, 130)).run(skipper())
    assert script.codes == ["rollback", "recovered"]
    assert_identical(healed, Script(tmp_path / "clean", make, recovers=False).run(skipper()))


def test_beside_a_doctor_nothing_is_left_watching(tmp_path):
    Script(tmp_path, damage=50).run(tb.Doctor(ignore="non_finite"))
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_rollback_does_not_reach_the_scripts_handler_of_exceptions(tmp_path):
    script, caught = Script(tmp_path, damage=50), []
    script.trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda _, error: caught.append(error))
    assert_identical(script.run(), clean(tmp_path).model)
    assert caught == []


def test_wrong_set_ups_name_the_fix_and_detach_gives_run_back(tmp_path):
    trainer = tb.create_trainer(
        model := nn.Linear(4, 1), torch.optim.SGD(model.parameters()), F.mse_loss
    )
    (recover := tb.Recover()).attach(trainer)
    with pytest.raises(RuntimeError, match="Attach AutoResume"):
        trainer.run([(X, Y)])
    tb.AutoResume(tmp_path).attach(trainer)
    with pytest.raises(ValueError, match="an iterator does not allow"):
        trainer.run(iter([(X, Y)]))
    recover.detach(trainer)
    assert "run" not in vars(trainer)
    assert tb.Run(trainer).handlers(tb.Doctor) == ()


def on_two_ranks(rank, folder):
    script = Script(folder, damage=130 if rank else None, wrap=DistributedDataParallel)
    assert_identical(script.run(), clean(folder, wrap=DistributedDataParallel).model)
    assert script.codes == ["rollback", "recovered"] * (rank == 0)


@pytest.mark.slow
def test_damage_on_one_rank_takes_all_back(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]


def test_an_average_in_a_handler_goes_back_to_the_start_too(tmp_path):
    def average_of(script):
        (average := EMAHandler(script.model, 0.1)).attach(script.trainer)
        script.run()
        return average.ema_model

    damaged = average_of(Script(tmp_path, damage=130, every=1000))
    assert_identical(damaged, average_of(Script(tmp_path / "clean", recovers=False)))


@pytest.mark.filterwarnings("error:A resumed run")
def test_the_incidents_stay_in_a_list_that_a_handler_refers_to(tmp_path):
    script, seen = Script(tmp_path, bad={30, 270}), []
    script.trainer.on(Events.COMPLETED)(lambda: seen.extend(script.codes))
    script.run()
    assert seen == ["rollback", "rollback", "recovered"] * 2


@pytest.mark.parametrize("first", [150, 151, 152])
@pytest.mark.matrix
def test_a_stretch_is_skipped_wherever_it_begins_in_a_window(first, tmp_path):
    script = Script(tmp_path, bad=range(first, first + 60))
    script.run(tb.GradientAccumulation(3), doctor := tb.Doctor())
    [remedy] = script.recover.journal.adopted
    assert remedy.rate == 1
    assert script.loss < 2 * clean(tmp_path).loss + 0.1
    assert not {"not_learning", "diverging"} & {finding.code for finding in doctor.findings}
