"""What a script does between its steps: other backward passes, new optimizers, its own windows."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, global_hooks, joined, mlp, steps, values

DATA = batches()


class Script:
    def __init__(self, *handlers, edit=lambda model: None):
        self.model, self.losses, self.edit = mlp(), [], edit
        self.renew()
        self.trainer = Engine(self.step)
        for handler in handlers:
            handler.attach(self.trainer)

    def renew(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def loss(self, batch):
        self.losses.append((loss := F.cross_entropy(self.model(batch[0]), batch[1])).item())
        return loss

    def step(self, engine, batch):
        self.loss(batch).backward()
        self.edit(self.model)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, data=DATA, epochs=3):
        self.trainer.run(data, max_epochs=epochs)
        return self.model.state_dict()


def saliency(model):
    model(DATA[0][0]).backward(torch.ones(8, 3))
    model.zero_grad()


def probe(model):
    head = nn.Linear(3, 1)
    (100 * head(model(DATA[0][0]).detach())).sum().backward()
    torch.optim.SGD(head.parameters(), 0.1).step()


@pytest.mark.parametrize("job", [saliency, probe])
@pytest.mark.parametrize("window", [None, 2])
def test_a_backward_pass_at_an_epochs_end_is_no_training(job, window):
    def outcome(job):
        sink, penalty = tb.MemorySink(), lambda step: step.model[0].weight.square().mean()
        controls = [tb.GradientAccumulation(window)] if window else []
        script = Script(tb.LossLogger(sink, every=1), tb.Regularizer(penalty), *controls)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(script.optimizer, 0.9)
        script.trainer.on(Events.EPOCH_COMPLETED)(lambda: (scheduler.step(), job(script.model)))
        return script.run(), sink.scalars["train/loss_smoothed"]

    assert_identical(outcome(job), outcome(lambda model: None))


def test_a_further_update_at_an_epochs_end_is_made_as_it_is_written():
    def weights(data, *handlers):
        script = Script(*handlers)
        script.trainer.on(Events.EPOCH_COMPLETED)(lambda: script.step(None, DATA[0]))
        return script.run(data)

    torch.testing.assert_close(weights(DATA, tb.GradientAccumulation(4)), weights([joined(DATA)]))


def test_a_handler_updates_for_a_step_that_only_reads_the_rate(sink):
    def weights(*handlers):
        script, kept = Script(), []

        def step(engine, batch):
            kept.append(script.loss(batch))
            return {"lr": script.optimizer.param_groups[0]["lr"]}

        def update():
            torch.stack(kept).mean().backward()
            script.optimizer.step()
            script.optimizer.zero_grad()
            kept.clear()

        script.trainer = Engine(step)
        script.trainer.add_event_handler(Events.EPOCH_COMPLETED, update)
        for handler in handlers:
            handler.attach(script.trainer)
        return script.run()

    torch.testing.assert_close(weights(tb.SkipNonFinite(), tb.LossLogger(sink, every=4)), weights())
    assert steps(sink.scalars["train/loss"]) == [4, 8, 12]


def test_a_handler_may_have_an_optimizer_for_a_while(sink):
    script = Script(tb.LossLogger(sink, every=4))

    @script.trainer.on(Events.ITERATION_COMPLETED(once=2))
    def adapt(engine):
        engine.state.inner = torch.optim.SGD(script.model.parameters(), 0)
        engine.state.inner.step()
        del engine.state.inner

    assert_identical(script.run(), Script().run())


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.ITERATION_COMPLETED(once=2)])
def test_a_new_optimizer_is_clipped_too(event, is_named):
    hooks, script = global_hooks(), Script(tb.GradientClipping(0.01))
    if is_named:
        tb.StepEventsAdapter(script.model, script.optimizer).attach(script.trainer)
    script.trainer.add_event_handler(event, lambda: script.renew())
    plain = Script(edit=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    torch.testing.assert_close(script.run(), plain.run())
    assert global_hooks() == hooks


class ByHand(Script):
    offset = 1

    def step(self, engine, batch):
        (self.loss(batch) / 4).backward()
        self.edit(self.model)
        if ((engine.state.iteration - 1) % engine.state.epoch_length + self.offset) % 4 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 10)


@pytest.mark.parametrize(("count", "edit"), [(8, clip), (10, lambda model: None)])
def test_the_loss_of_a_window_by_hand_is_logged_whole(count, edit, sink):
    script = ByHand(tb.LossLogger(sink, every=1), edit=edit)
    script.run(batches([8] * count))
    assert values(sink.scalars["train/loss"]) == pytest.approx(script.losses)


def test_a_halved_loss_is_not_taken_for_a_share_of_a_known_window(sink):
    class Halved(Script):
        def step(self, engine, batch):
            (0.5 * self.loss(batch)).backward()
            if engine.state.iteration % 4 == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()

    (script := Halved(tb.LossLogger(sink, every=1))).run()
    halves = [loss / 2 for loss in script.losses]
    assert values(sink.scalars["train/loss"])[4:] == pytest.approx(halves[4:])


@pytest.mark.parametrize(("offset", "edit"), [(1, clip), (0, lambda model: None)])
def test_a_penalty_is_refused_in_any_window_by_hand(offset, edit):
    script = ByHand(tb.Regularizer(lambda step: step.output.square().mean()), edit=edit)
    script.offset = offset
    with pytest.raises(RuntimeError, match="Add it to your loss"):
        script.run()


def test_weights_that_are_initialised_through_data_begin_a_new_run(sink):
    script = Script(tb.LossLogger(sink, every=4))
    for _ in range(2):
        nn.init.normal_(script.model[0].weight.data)
        script.run(epochs=1)
    assert steps(sink.scalars["train/loss"]) == [4, 4]


def test_a_handler_may_not_undo_the_steps_own_clipping():
    script = Script(edit=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    tb.GradientClipping(100).attach(script.trainer)
    weight = script.model[0].weight
    script.trainer.on(tb.StepEvents.BACKWARD_COMPLETED)(lambda: weight.grad.nan_to_num_())
    with pytest.raises(RuntimeError, match="Move it to UPDATE_STARTED"):
        script.run()


def test_a_streams_last_window_is_clipped_over_all_its_networks():
    def trained(data, *handlers):
        encoder, head = mlp(outputs=5), mlp(inputs=5)
        optimizers = [torch.optim.SGD(part.parameters(), 1) for part in (encoder, head)]

        def step(engine, batch):
            F.cross_entropy(head(encoder(batch[0])), batch[1]).backward()
            nn.utils.clip_grad_norm_([*encoder.parameters(), *head.parameters()], 0.01)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

        trainer = Engine(step)
        for handler in handlers:
            handler.attach(trainer)
        trainer.run(iter(data))
        return encoder.state_dict(), head.state_dict()

    data = batches([8] * 7)
    accumulated = trained(data, tb.GradientAccumulation(4))
    torch.testing.assert_close(accumulated, trained([joined(data[:4]), joined(data[4:])]))
