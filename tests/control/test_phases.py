import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as tb
from ignite_tb_ext import Phase, PhaseEvents, Phases
from tests.support import assert_identical, batches, joined, mlp, plain_loop

OWN, OTHER = batches([4] * 4), batches([6] * 6, seed=2)


def parts():
    model = mlp()
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, sgd, torch.optim.Adam(model[2].parameters(), lr=0.01)


def trainer_with(model, optimizer, *handlers):
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    for handler in handlers:
        handler.attach(trainer)
    return trainer


def schedule(adam):
    return Phases([Phase(1), Phase(1.5, OTHER, adam), Phase(0.25), Phase(0.5)])


def test_weights_are_those_of_plain_loops_one_after_another():
    expected, sgd, adam = parts()
    for optimizer, data in [(sgd, OWN), (adam, OTHER + OTHER[:3]), (sgd, OWN[:3])]:
        plain_loop(expected, optimizer, F.cross_entropy, data)
    model, sgd, adam = parts()
    trainer_with(model, sgd, schedule(adam)).run(OWN)
    assert_identical(model, expected)


def test_no_window_spans_two_phases():
    expected, sgd, adam = parts()
    for optimizer, data in [(sgd, OWN), (adam, OTHER), (adam, OTHER[:3])]:
        windows = [joined(data[start : start + 4]) for start in range(0, len(data), 4)]
        plain_loop(expected, optimizer, F.cross_entropy, windows)
    plain_loop(expected, sgd, F.cross_entropy, [OWN[0], joined(OWN[1:3])])
    model, sgd, adam = parts()
    trainer_with(model, sgd, schedule(adam), tb.GradientAccumulation(4)).run(OWN)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_move_to_each_optimizer(flat):
    expected, sgd, adam = parts()
    trainer_with(expected, sgd, schedule(adam)).run(OWN)
    model, sgd, adam = parts()
    precision = tb.MixedPrecision(init_scale=64, master_weights=True, flat_master=flat)
    trainer = trainer_with(model, sgd, schedule(adam), precision)
    trainer.run(OWN)
    assert model[0].weight.dtype == torch.float16
    precision.detach(trainer)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=2e-3, rtol=0)


def test_events_frame_each_phase_in_every_run():
    model, sgd, adam = parts()
    trainer, seen = trainer_with(model, sgd, schedule(adam)), []

    def note(engine, what):
        seen.append((what, engine.state.phase_number, engine.state.iteration))

    trainer.add_event_handler(PhaseEvents.PHASE_STARTED, note, "start")
    trainer.add_event_handler(PhaseEvents.PHASE_COMPLETED(every=2), note, "end")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, note, "epoch")
    trainer.run(OWN)
    trainer.run(OWN)
    assert seen == 2 * [
        *[("start", 1, 0), ("epoch", 1, 4)],
        *[("start", 2, 4), ("epoch", 2, 10), ("epoch", 2, 13), ("end", 2, 13)],
        *[("start", 3, 13), ("epoch", 3, 14)],
        *[("start", 4, 14), ("epoch", 4, 16), ("end", 4, 16)],
    ]


def test_needs_no_data_of_the_runs_and_takes_data_of_no_length():
    model, sgd, _ = parts()
    phases = Phases([Phase(1, OWN), Phase(2, iter(OTHER), epoch_length=3)])
    assert trainer_with(model, sgd, phases).run().iteration == 10


def test_a_cut_epoch_does_not_shift_the_phases():
    model, sgd, adam = parts()
    trainer, sizes = trainer_with(model, sgd, schedule(adam)), []
    trainer.on(Events.ITERATION_COMPLETED)(lambda e: sizes.append(len(e.state.batch[0])))
    trainer.on(Events.ITERATION_COMPLETED(once=2))(lambda e: e.terminate_epoch())
    trainer.run(OWN)
    assert sizes == [4] * 2 + [6] * 9 + [4] * 3


def test_each_network_of_a_gan_can_change_its_optimizer():
    generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
    own = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (generator, critic)]
    adam = torch.optim.Adam(critic.parameters())
    trainer = tb.create_gan_trainer(generator, critic, *own, latent_dim=2)
    Phases([Phase(1), Phase(0.5, optimizer={"critic": adam})]).attach(trainer)
    trainer.run(OWN)
    assert adam.state[critic.weight]["step"] == 2


def pictures(size):
    images = torch.rand(4, 1, size, size)
    return DataLoader(TensorDataset(images, images), batch_size=2, shuffle=True)


def test_validation_and_image_grids_follow_the_data(sink):
    model, small, large, sizes = nn.Conv2d(1, 1, 1), pictures(64), pictures(76), []
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), F.mse_loss)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.mse_loss)})
    evaluator.on(Events.COMPLETED)(lambda e: sizes.append(e.state.output[0].shape[-1]))
    Phases([Phase(1), Phase(1, large, valid_data=pictures(68)), Phase(1)]).attach(trainer)
    tb.Validate(evaluator, small).attach(trainer)
    tb.ImageGrids(sink, model, {"train": small, "valid": small}, every=2).attach(trainer)
    trainer.run(small)

    assert sizes == [64, 68, 64]
    for split, growth in (("train", 12), ("valid", 4)):
        first, second, third = (min(i.shape[:2]) for _, i in sink.images[f"images/{split}/target"])
        assert (second - first, third) == (growth, first)


def test_a_gans_grids_keep_their_noise_beside_the_new_images(sink):
    generator = nn.Sequential(nn.Linear(2, 64**2), nn.Unflatten(1, (1, 64, 64)))
    model, sgd, _ = parts()
    trainer = tb.create_trainer(model, sgd, F.cross_entropy, prepare_batch=lambda *_, **k: OWN[0])
    Phases([Phase(1, pictures(68))]).attach(trainer)
    fixed = {"train": (torch.randn(2, 2), torch.rand(2, 1, 64, 64))}
    tb.ImageGrids(sink, generator, fixed, every=2).attach(trainer)
    trainer.run()
    [(_, generated)], [(_, real)] = (
        sink.images[f"images/train/{k}"] for k in ("generated", "target")
    )
    assert real.shape[0] - generated.shape[0] == 4


def test_a_wrong_set_up_is_refused_before_training():
    model, sgd, adam = parts()
    with pytest.raises(ValueError, match="without max_epochs"):
        trainer_with(model, sgd, schedule(adam)).run(OWN, max_epochs=9)
    with pytest.raises(ValueError, match=r"phase 2 has no length.*epoch_length="):
        trainer_with(model, sgd, Phases([Phase(1), Phase(1, iter(OWN))])).run(OWN)
    with pytest.raises(ValueError, match="name the network"):
        trainer_with(model, sgd, Phases([Phase(1, optimizer={"critic": adam})])).run(OWN)
    with pytest.raises(TypeError, match="optimizer="):
        Phase(1, adam)
    with pytest.raises(TypeError, match="list of Phase"):
        Phases([1, 2])
    trainer = create_supervised_trainer(model, sgd, F.cross_entropy)
    schedule(adam).attach(trainer)
    with pytest.raises(RuntimeError, match="create_trainer"):
        trainer.run(OWN)


def test_a_run_that_failed_to_start_can_be_run_again():
    model, sgd, adam = parts()
    trainer = trainer_with(model, sgd, schedule(adam), wrong := tb.WeightDecay([0.1, 0.2]))
    with pytest.raises(ValueError, match="2 rates"):
        trainer.run(OWN)
    wrong.detach(trainer)
    assert trainer.run(OWN).iteration == 16


def test_ignites_own_resume_is_refused_where_it_would_land_in_the_wrong_epoch():
    model, sgd, adam = parts()
    trainer = trainer_with(model, sgd, schedule(adam))
    trainer.load_state_dict({"iteration": 11, "epoch_length": 3, "max_epochs": 5})
    with pytest.raises(RuntimeError, match="AutoResume"):
        trainer.run(OWN)
