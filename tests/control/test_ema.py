import copy

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.metrics import Loss
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ignite_tb_ext as tb
from tests.processes import on_ranks
from tests.support import assert_identical, batches, joined, mlp, relative_error, sgd, steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ignite_tb_ext")


def trainer_for(model, *handlers):
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    for handler in handlers:
        handler.attach(trainer)
    return trainer


def torchs_average(trainer, model, decay):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    trainer.add_event_handler(
        tb.StepEvents.UPDATE_COMPLETED, lambda: average.update_parameters(model)
    )
    return average.module.eval()


def test_it_is_torchs_average_once_for_each_update(device):
    model, ema = nn.Sequential(nn.BatchNorm1d(4), mlp()).to(device), tb.EMA(0.7)
    trainer = trainer_for(model, ema, tb.GradientAccumulation(3), tb.SkipNonFinite())
    expected, early = torchs_average(trainer, model, 0.7), ema.model
    data = batches((8,) * 7, device=device)
    data[4][0].fill_(torch.nan)  # a skipped update
    trainer.run(data, max_epochs=2)
    assert early is ema.model
    assert not ema.model.training
    torch.optim.swa_utils.update_bn([*data[:4], *data[5:]], expected)
    assert relative_error(ema.model.state_dict(), expected.state_dict()) < 1e-6
    assert relative_error(ema.model.state_dict(), model.state_dict()) > 1e-3


def history_of(trainer):
    seen = []

    @trainer.on(tb.StepEvents.UPDATE_COMPLETED)
    def note():
        seen.append({n: p.detach().double() + 0 for n, p in trainer.state.step.parameters.items()})

    return seen


def averaged(history, decays):
    average = history[0]
    for weights, decay in zip(history[1:], decays, strict=False):
        average = {name: decay * average[name] + (1 - decay) * weights[name] for name in average}
    return average


def test_the_warm_up_raises_the_decay_to_its_limit():
    trainer = trainer_for(mlp(), ema := tb.EMA(0.4, warmup=True))
    history = history_of(trainer)
    trainer.run(batches(), max_epochs=2)
    expected = averaged(history, [3 / 12, 4 / 13, 5 / 14, *[0.4] * 4])
    assert relative_error(ema.model.state_dict(), expected) < 1e-6


@pytest.mark.parametrize("masters", [False, True])
def test_small_steps_of_a_model_in_half_precision_add_up(masters):
    dtype, ema = (torch.float32 if masters else torch.bfloat16), tb.EMA(0.999)
    precision = [tb.MixedPrecision(torch.bfloat16, master_weights=True)] * masters
    trainer = trainer_for(mlp(dtype=dtype), ema, *precision)
    history = history_of(trainer)
    trainer.run(batches(dtype=dtype), max_epochs=5)
    found, expected = ema.model.state_dict(), averaged(history, [0.999] * 20)
    moves = [{name: w[name] - history[0][name] for name in w} for w in (found, expected)]
    assert relative_error(*moves) < 1e-3


def test_a_frozen_weight_takes_no_memory_until_it_trains():
    model, ema = mlp(), tb.EMA(0.5)
    model[0].requires_grad_(False)
    trainer = trainer_for(model, ema)
    history = history_of(trainer)
    trainer.run(batches())
    assert list(ema.state_dict()["weights"]) == ["2.weight", "2.bias"]
    assert_identical(ema.model[0], model[0])

    history.clear()
    model.load_state_dict(mlp().state_dict())  # so that the average starts anew
    trainer.on(Events.ITERATION_STARTED(once=3))(lambda: model.requires_grad_())
    trainer.run(batches())
    assert relative_error(ema.model.state_dict(), averaged(history, [0.5] * 4)) < 1e-6


def test_its_metrics_are_there_when_the_evaluators_handlers_run(sink):
    model, ema, valid, seen = mlp(), tb.EMA(0.9), batches((5, 3), seed=2), []
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    trainer = trainer_for(model, ema, tb.Validate(evaluator, valid, every_updates=3))
    tb.Monitor(sink, evaluator=evaluator).attach(trainer)
    x, y = joined(valid)

    @evaluator.on(Events.COMPLETED)
    def compare():
        expected = [F.cross_entropy(net(x), y).item() for net in (model, ema.model)]
        assert [evaluator.state.metrics[n] for n in ("loss", "ema_loss")] == pytest.approx(expected)
        seen.append(expected[1])

    trainer.run(batches(), max_epochs=2)
    assert sink.scalars["valid/ema_loss"] == [
        (3, pytest.approx(seen[0])),
        (6, pytest.approx(seen[1])),
    ]


def test_only_evaluators_of_the_live_model_evaluate_it():
    model, ema, metrics = mlp(), tb.EMA(0.9), {"loss": tb.WeightedMean(F.cross_entropy)}
    trainer = trainer_for(model, ema)
    own, live = (tb.create_evaluator(net, copy.deepcopy(metrics)) for net in (ema.model, model))
    for evaluator in (own, live):
        tb.Validate(evaluator, batches()).attach(trainer)
    trainer.run(batches())
    assert own.state.metrics == {"loss": live.state.metrics["ema_loss"]}

    live.state.metrics.clear()
    trainer_for(model, tb.EMA(evaluate=False), tb.Validate(live, batches())).run(batches())
    assert list(live.state.metrics) == ["loss"]


def test_of_a_gan_it_averages_the_generator_and_serves_image_grids(sink):
    generator = nn.Sequential(nn.Linear(2, 4), nn.Unflatten(1, (1, 2, 2)))
    critic, data = nn.Sequential(nn.Flatten(), nn.Linear(4, 1)), [torch.rand(4, 1, 2, 2)] * 4
    trainer = tb.create_gan_trainer(
        generator, critic, sgd(generator), sgd(critic), latent_dim=2, critic_steps=2
    )
    (ema := tb.EMA(0.5)).attach(trainer)
    tb.ImageGrids(sink, ema.model, (data[0], None), every=4, tag="ema").attach(trainer)
    trainer.run(data)
    assert ema.state_dict()["count"] == 2
    assert steps(sink.images["ema/valid/generated"]) == [4]


def test_after_a_restart_a_model_that_was_asked_for_early_is_the_saved_average(tmp_path):
    def run():
        model, ema = mlp(), tb.EMA(0.9)
        trainer, early = trainer_for(model, ema, tb.AutoResume(tmp_path)), ema.model
        trainer.run(batches())
        ema.copy_to_model()
        assert_identical(model, early)
        return early

    assert_identical(run(), run())


def on_two_ranks(rank, folder):
    data, valid = batches((8,) * 4, torch.float64), batches((8,), torch.float64, seed=3)
    whole = trainer_for(mlp(dtype=torch.float64), expected := tb.EMA(0.5))
    whole.run([joined(data[:2]), joined(data[2:])])
    loss = F.cross_entropy(expected.model(valid[0][0]), valid[0][1]).item()
    mesh = init_device_mesh("cpu", (2,))
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        model, ema = wrap(bare := mlp(dtype=torch.float64)), tb.EMA(0.5)
        evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
        trainer_for(model, ema, tb.Validate(evaluator, valid)).run(data[rank::2])
        assert evaluator.state.metrics["ema_loss"] == pytest.approx(loss, rel=1e-12)
        assert evaluator.state.metrics["loss"] != pytest.approx(loss, rel=1e-6)
        ema.copy_to_model()
        found = {n: getattr(p, "full_tensor", p.detach)() for n, p in bare.named_parameters()}
        assert relative_error(found, expected.model.state_dict()) < 1e-12


@pytest.mark.slow
def test_under_ddp_and_fsdp(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]


def test_bad_set_ups_name_the_fix():
    with pytest.raises(ValueError, match="below 1"):
        tb.EMA(1)
    with pytest.raises(RuntimeError, match="attach"):
        _ = tb.EMA().model
    with pytest.raises(ValueError, match="evaluate=False"):
        trainer_for(mlp(), tb.EMA(0.9), tb.EMA(0.99)).run(batches())
    with pytest.raises(ValueError, match="another model"):
        trainer_for(mlp(), tb.EMA(0.9, tb.create_evaluator(mlp()))).run(batches())


def test_the_average_of_a_bf16_model_takes_that_models_inputs():
    model, data = mlp(dtype=torch.bfloat16), batches(dtype=torch.bfloat16)
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    (ema := tb.EMA(0)).attach(trainer)
    trainer.run(data)
    x = data[0][0]
    assert_identical(ema.model(x), model.float()(x.float()))


@pytest.mark.parametrize("is_teacher", [False, True])
def test_batch_norm_is_fitted_to_what_an_unchanged_step_gives_the_model(is_teacher):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    optimizer, ema, seen = sgd(model), tb.EMA(0.7), []
    model[2].running_mean.fill_(0.7)

    def step(engine, batch):
        model.train()[2].eval()
        x = (batch[0] - 128) / 50
        seen.append(ema.model(x) if is_teacher else None)
        optimizer.zero_grad()
        F.cross_entropy(model(x), batch[1]).backward()
        optimizer.step()

    data = batches((8,) * 5)
    ema.attach(trainer := Engine(step))
    trainer.run([(50 * x + 128, y) for x, y in data])
    torch.testing.assert_close(ema.model[0].running_mean, joined(data)[0].mean(0))
    assert ema.model[2].running_mean.tolist() == pytest.approx([0.7] * 4)
    assert len(seen) == 5


@pytest.mark.parametrize("updates", [1, 3])
def test_the_average_is_of_the_weights_as_the_step_function_has_clamped_them(updates):
    optimizer = sgd(model := mlp(), lr=1)
    swa = torch.optim.swa_utils
    reference = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9))

    def step(engine, batch):
        for _ in range(updates):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()
            for weight in model.parameters():
                weight.data.clamp_(-0.01, 0.01)
            reference.update_parameters(model)

    tb.StepEventsAdapter(model, optimizer).attach(trainer := Engine(step))
    (ema := tb.EMA(0.9)).attach(trainer)
    trainer.run(batches(), max_epochs=2)
    torch.testing.assert_close(ema.model.state_dict(), reference.module.state_dict())


def test_its_pass_adds_to_nothing_that_the_script_collects():
    model, data, sizes, rows, seen = mlp(), batches(), [], [], []
    by_hand = Loss(F.cross_entropy)
    model.register_forward_hook(lambda _, __, output: rows.append(len(output)))

    def infer(engine, batch):
        sizes.append(len(batch[0]))
        by_hand.update(output := (model(batch[0]), batch[1]))
        return output

    Loss(F.cross_entropy).attach(evaluator := Engine(infer), "loss")
    trainer = trainer_for(model, tb.EMA(0.7, evaluator))

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        sizes.clear(), rows.clear(), by_hand.reset()
        evaluator.run(data)
        seen.append((sum(sizes), sum(rows)))

    trainer.run(data, max_epochs=2)
    x, y = joined(data)
    assert seen == [(len(x), len(x))] * 2
    assert by_hand.compute() == pytest.approx(F.cross_entropy(model(x), y).item())
    assert evaluator.state.metrics["ema_loss"] != pytest.approx(by_hand.compute())


def test_state_that_only_a_handler_gives_the_evaluators_step_is_named():
    model = mlp()
    evaluator = Engine(lambda engine, batch: model(batch[0]) * engine.state.scale)
    evaluator.on(Events.EPOCH_STARTED)(lambda: setattr(evaluator.state, "scale", 1))
    trainer = trainer_for(model, tb.EMA(0.7), tb.Validate(evaluator, batches()))
    with pytest.raises(AttributeError, match=r"state\.scale.*Set it in the step"):
        trainer.run(batches())
