"""What a script keeps for itself while handlers control its step, and what is refused."""

import threading

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.engine.unchanged import scripts
from tests.processes import on_ranks
from tests.support import (
    Kill,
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

DOUBLE = torch.float64
OPTIMIZERS = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "NAdam"]


def trained(step, data, *handlers, **options):
    trainer = step if isinstance(step, Engine) else Engine(step)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run(data, **options)
    return trainer


def big(data, size):
    return [joined(data[at : at + size]) for at in range(0, len(data), size)]


class Lookahead(torch.optim.Optimizer):
    """A wrapper that counts its own steps, whether or not there are gradients."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.count += 1
        self.inner.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_steps_once_for_each_window(name, device):
    data = batches((8, 3, 5, 7, 2), torch.float32, device=device)
    ours, theirs = (mlp().to(device) for _ in range(2))
    optimizers = [getattr(torch.optim, name)(m.parameters(), 0.01) for m in (ours, theirs)]
    trainer = create_supervised_trainer(ours, optimizers[0], F.cross_entropy)
    trained(trainer, data, tb.GradientAccumulation(2))
    plain_loop(theirs, optimizers[1], F.cross_entropy, big(data, 2))
    assert relative_error(ours.state_dict(), theirs.state_dict()) < 1e-5


def test_a_wrapper_steps_once_for_each_window_too():
    optimizer = Lookahead(sgd(model := mlp()))
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    trained(trainer, iter(batches([4] * 7)), tb.GradientAccumulation(3))
    assert optimizer.count == 3


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("repeats", [1, 2])
def test_an_update_is_complete_only_after_a_wrappers_own_write(window, repeats):
    class Shrinking(Lookahead):
        def step(self):
            for _ in range(repeats):
                super().step()
                model[0].weight.data.mul_(0.5)
                written.append(model[0].weight.clone())

    optimizer, written, seen = Shrinking(sgd(model := mlp())), [], []
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    tb.StepEventsAdapter(model, optimizer.inner).attach(trainer)
    trainer.on(tb.StepEvents.UPDATE_COMPLETED)(lambda: seen.append(model[0].weight.clone()))
    handlers = [tb.GradientAccumulation(window)] if window > 1 else []
    trained(trainer, iter(batches([4] * 7)), *handlers)
    assert torch.equal(torch.stack(seen), torch.stack(written))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stream", [False, True])
def test_the_scripts_scheduler_counts_batches_as_it_was_written_to(stream):
    optimizer, used = sgd(model := mlp(), lr=1), []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_pre_hook(lambda *_: used.append(optimizer.param_groups[0]["lr"]))

    def step(engine, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    data = batches([4] * 5)
    trained(step, iter(data) if stream else data, tb.GradientAccumulation(2))
    assert (scheduler.last_epoch, used) == (5, [0.5, 0.5**3, 0.5 ** (5 if stream else 4)])


@pytest.mark.parametrize("place", ["before", "after forward", "after step", "in a handler"])
@pytest.mark.parametrize("to_none", [True, False])
def test_zero_grad_loses_nothing_wherever_it_stands(place, to_none):
    optimizer, data = sgd(model := mlp(dtype=DOUBLE)), batches((8, 3, 5, 7), DOUBLE)

    def clear(here):
        if here == place:
            optimizer.zero_grad(set_to_none=to_none)

    def step(engine, batch):
        clear("before")
        loss = F.cross_entropy(model(batch[0]), batch[1])
        clear("after forward")
        loss.backward()
        optimizer.step()
        clear("after step")

    trainer = Engine(step)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: clear("in a handler"))
    trained(trainer, data, tb.GradientAccumulation(2))
    plain_loop(plain := mlp(dtype=DOUBLE), sgd(plain), F.cross_entropy, big(data, 2))
    assert relative_error(model.state_dict(), plain.state_dict()) < 1e-13


@pytest.mark.parametrize("window", [None, 2])
def test_the_logged_norm_is_from_before_the_scripts_clipping(window, sink):
    made, data = scripts.classifier(DOUBLE), scripts.data((8, 3))
    handlers = [tb.GradientAccumulation(window)] if window else []
    scripts.with_handlers(made, data, tb.GradientStats(sink, every=1), *handlers)
    x, _, y = map(torch.cat, zip(*data[: window or 1], strict=True))
    F.cross_entropy((plain := mlp(dtype=DOUBLE))(x), y).backward()
    true = float(nn.utils.get_total_norm([p.grad for p in plain.parameters()]))
    assert true > 0.1
    assert values(sink.scalars["model/gradients/global_norm"])[0] == pytest.approx(true)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("guard", [list, lambda: [tb.SkipNonFinite()]])
def test_the_scripts_scaler_sees_each_window_once(fused, guard, sink):
    def make():
        model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**19, growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)

        def forward(batch):
            with torch.autocast("cpu", torch.float16):
                return F.cross_entropy(model(batch[0]), batch[1])

        return model, scaler, optimizer, forward

    model, scaler, optimizer, forward = make()

    def step(engine, batch):
        optimizer.zero_grad()
        scaler.scale(forward(batch)).backward()
        scaler.step(optimizer)
        scaler.update()

    data, logger = batches([4] * 16), tb.HyperparameterLogger(sink, every=16)
    trained(step, data, tb.GradientAccumulation(2), logger, *guard())

    (plain, theirs, other, plain_forward), skipped = make(), 0
    for window in zip(data[::2], data[1::2], strict=True):
        other.zero_grad()
        for batch in window:
            theirs.scale(plain_forward(batch) / 2).backward()
        before = theirs.get_scale()
        theirs.step(other)
        theirs.update()
        skipped += theirs.get_scale() < before
    assert_identical(model, plain)
    assert scaler.state_dict() == theirs.state_dict()
    assert 0 < skipped == values(sink.scalars["model/hyperparameters/skipped_updates"])[0] < 8


@pytest.mark.parametrize("window", [1, 2])
def test_the_scale_falls_even_if_the_script_leaves_out_what_has_overflowed(window):
    optimizer = sgd(model := mlp())

    def step(engine, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()

    precision = tb.MixedPrecision(init_scale=2**22)
    trainer = trained(step, batches([4] * 20), precision, tb.GradientAccumulation(window))
    assert precision.scale < 2**22
    assert tb.Run(trainer).handlers(tb.Network)[0].updates > 2


def test_only_one_of_two_networks_that_share_a_loss_accumulates():
    made, data = scripts.shared_loss(DOUBLE), scripts.data((8, 3))
    scripts.with_handlers(made, data, tb.GradientAccumulation(2, only="body"))
    body, head = scripts.shared_loss(DOUBLE).modules.values()
    for_head, counts = (
        torch.optim.SGD(head.parameters(), 0.1, 0.9),
        [(b[2] >= 0).sum() for b in data],
    )
    for (x, _, y), count in zip(data, counts, strict=True):
        loss = F.cross_entropy(head(body(x)), y)
        (loss * count / sum(counts)).backward(inputs=list(body.parameters()), retain_graph=True)
        for_head.zero_grad()
        loss.backward(inputs=list(head.parameters()))
        nn.utils.clip_grad_value_(head.parameters(), 0.05)
        for_head.step()
    scripts.adam(body).step()
    expected = nn.ModuleDict({"body": body, "head": head}).state_dict()
    assert relative_error(made.modules.state_dict(), expected) < 1e-12


def test_a_stated_weight_is_used_and_the_step_runs_once_for_each_batch():
    optimizer, calls, data = (
        sgd(model := mlp(dtype=DOUBLE)),
        threading.Semaphore(0),
        batches((8, 2), DOUBLE),
    )

    def step(engine, batch):
        calls.release()
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    trained(step, data, tb.GradientAccumulation(2, batch_weight=lambda x, y: 1))
    plain = mlp(dtype=DOUBLE)
    sum(F.cross_entropy(plain(x), y) / 2 for x, y in data).backward()
    assert (
        relative_error(
            gradients_of(model.named_parameters()), gradients_of(plain.named_parameters())
        )
        < 1e-13
    )
    assert calls._value == 2


SUMS = {
    "sums with coefficients": lambda p, y: (
        F.cross_entropy(p, y, reduction="sum") - 0.5 * p.exp().sum()
    ),
    "a loop": lambda p, y: sum(row.square().mean() for row in p),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_added_up_even_if_the_step_cannot_run_again(name):
    optimizer, data = sgd(model := mlp(dtype=DOUBLE)), batches((8, 4, 5, 7), DOUBLE)
    counters = [[iter(range(99))]]  # too deep for a tap

    def step(engine, batch):
        next(counters[0][0])
        optimizer.zero_grad()
        SUMS[name](model(batch[0]), batch[1]).backward()
        optimizer.step()

    trained(step, data, tb.GradientAccumulation(2))
    plain_loop(plain := mlp(dtype=DOUBLE), sgd(plain), SUMS[name], big(data, 2))
    assert relative_error(model.state_dict(), plain.state_dict()) < 1e-13


def test_a_loop_of_updates_fills_whole_windows_also_at_an_epochs_end():
    optimizer, updates = sgd(model := mlp()), []
    optimizer.register_step_post_hook(lambda *_: updates.append(trainer.state.iteration))

    def step(engine, batch):
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            optimizer.step()

    trained(trainer := Engine(step), batches([4] * 3), tb.GradientAccumulation(2))
    assert updates == [1, 2, 2, 3, 3]


def test_a_time_first_model_with_a_carried_state_is_not_refused():
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(9, 4), "rnn": nn.GRU(4, 9)})
    optimizer, hidden = sgd(model), [torch.zeros(1, 3, 9)]

    def step(engine, batch):
        optimizer.zero_grad()
        output, state = model.rnn(model.embed(batch[0]), hidden[0])
        hidden[0] = state.detach()
        F.cross_entropy(output.flatten(0, 1), batch[1].flatten()).backward()
        optimizer.step()

    trainer = trained(
        step, list(map(tuple, torch.randint(9, (4, 2, 6, 3)))), tb.GradientAccumulation(2)
    )
    assert tb.Run(trainer).handlers(tb.Network)[0].updates == 2


def test_an_engine_that_the_step_runs_keeps_its_precision():
    optimizer, types = sgd(model := mlp()), set()
    evaluator = Engine(lambda engine, batch: model(batch[0]).dtype)

    def step(engine, batch):
        types.add(("other", evaluator.run([batch]).output))
        types.add(("own", (output := model(batch[0])).dtype))
        optimizer.zero_grad()
        F.cross_entropy(output, batch[1]).backward()
        optimizer.step()

    trained(step, batches(), tb.MixedPrecision(torch.bfloat16))
    assert types == {("other", torch.float32), ("own", torch.bfloat16)}


@pytest.mark.parametrize("tool", [tb.lr_find, tb.preflight])
def test_a_trial_run_is_refused_if_a_handler_makes_the_updates(tool):
    with pytest.raises(ValueError, match="updated by a handler"):
        tool(scripts.reinforce(DOUBLE).engine, scripts.data((4, 4)))


def refused_steps(model, optimizer):
    def loss_of(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def closure(engine, batch):
        optimizer.step(lambda: loss_of(batch).backward())

    def accumulating(engine, batch):
        (loss_of(batch) / 2).backward()
        if engine.state.iteration % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()

    def own_autocast(engine, batch):
        with torch.autocast("cpu", enabled=False):
            loss_of(batch).backward()
        optimizer.step()

    def by_hand(engine, batch):
        found = torch.autograd.grad(loss_of(batch), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient
        optimizer.step()

    def clips_between(engine, batch):
        for _ in range(2):
            loss_of(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    def mean_and_sum(engine, batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        model(batch[0]).square().sum().backward()
        optimizer.step()

    def contrastive(engine, batch):
        optimizer.zero_grad()
        output = model(batch[0])
        F.cross_entropy(output @ output.T, torch.arange(len(output))).backward()
        optimizer.step()

    def ordinary(engine, batch):
        loss_of(batch).backward()
        optimizer.step()

    return locals()


@pytest.mark.parametrize(
    ("name", "handler", "reason"),
    [
        ("closure", tb.SkipNonFinite(), "a closure"),
        ("accumulating", tb.GradientAccumulation(2), "already accumulates"),
        ("accumulating", tb.MixedPrecision(torch.bfloat16), "already accumulates"),
        ("own_autocast", tb.MixedPrecision(), "autocast block of its own"),
        ("by_hand", tb.GradientAccumulation(2), "without calling backward"),
        ("clips_between", tb.GradientAccumulation(2), "between two of its backward passes"),
        ("mean_and_sum", tb.GradientAccumulation(2), "call backward once"),
        ("contrastive", tb.GradientAccumulation(2), "compares samples"),
        ("ordinary", tb.Mixup(), r"stays as it is.*create_trainer"),
        ("ordinary", tb.Microbatches(2), "create_trainer"),
        ("ordinary", tb.MixedPrecision(master_weights=True), r"stays as it is.*create_trainer"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_update(name, handler, reason):
    step = refused_steps(model := mlp(), sgd(model))[name]
    with pytest.raises((RuntimeError, ValueError), match=reason):
        trained(step, batches(), handler)
    assert_identical(model, mlp())


def test_a_script_that_accumulates_by_itself_is_watched_with_its_whole_loss(sink):
    model, data = mlp(), batches()
    trainer = create_supervised_trainer(
        model, sgd(model, lr=0), F.cross_entropy, gradient_accumulation_steps=2
    )
    trained(trainer, data, tb.Monitor(sink, loss_every=1))
    expected = [F.cross_entropy(model(x), y).item() for x, y in data]
    assert values(sink.scalars["train/loss"]) == pytest.approx(expected)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_patched_after_an_iteration(fails):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer, seen = sgd(model), []

    def patches():
        held = {*vars(optimizer), *vars(scaler)} & {"step", "scale", "update"}
        autocast = torch.is_autocast_enabled("cpu")
        return (
            torch.autograd.backward,
            torch.Tensor.backward,
            held,
            autocast,
            len(model._forward_hooks),
        )

    def step(engine, batch):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(batch[0]), batch[1])).backward()
        if fails and engine.state.iteration == 3:
            raise Kill
        scaler.step(optimizer)
        scaler.update()

    before, trainer = patches(), Engine(step)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(patches()))
    with pytest.raises(Kill) if fails else torch.enable_grad():
        trained(trainer, batches(), tb.GradientAccumulation(2), tb.MixedPrecision(torch.bfloat16))
    assert {*map(str, seen), str(patches())} == {str(before)}


def test_another_thread_and_another_engine_train_as_they_would_alone():
    others = {}

    def train_another(key):
        model = others[key] = mlp()
        create_supervised_trainer(model, sgd(model), F.cross_entropy).run(batches())

    def meanwhile(*_):
        if not others:
            (thread := threading.Thread(target=train_another, args=["thread"])).start()
            thread.join()
            train_another("engine")

    model = mlp()
    model[0].register_forward_hook(meanwhile)
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy)
    trained(trainer, batches(), tb.GradientAccumulation(4))
    plain_loop(plain := mlp(), sgd(plain), F.cross_entropy, batches())
    assert_identical(list(others.values()), [plain, plain])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapped", "in place", "a function"])
def test_a_compiled_model_is_compiled_once(how, sink):
    torch.compiler.reset()
    model, counter, data = mlp(dtype=DOUBLE), CompileCounter(), batches([8] * 12, DOUBLE)
    optimizer, counts = sgd(model), []
    model = nn.Sequential(scripts.Calls(model))
    if how == "in place":
        model[0].compile(backend=counter)
    call = {"wrapped": torch.compile(model, backend=counter), "in place": model}.get(how)
    call = call or torch.compile(lambda x: model(x), backend=counter)

    def step(engine, batch):
        optimizer.zero_grad()
        F.cross_entropy(call(batch[0]), batch[1]).backward()
        optimizer.step()

    trainer = Engine(step)
    trainer.on(Events.ITERATION_COMPLETED)(lambda: counts.append(counter.frame_count))
    trained(trainer, data, tb.GradientAccumulation(3), tb.Monitor(sink, stats_every=2))
    plain_loop(plain := mlp(dtype=DOUBLE), sgd(plain), F.cross_entropy, big(data, 3))
    assert counts == [1] * 12
    assert relative_error(model[0].inner.state_dict(), plain.state_dict()) < 1e-13


def ddp_accumulates(rank, folder):
    data = [batches((8, 3, 5, 7, 2, 6, 4), DOUBLE), batches((2, 6, 4, 1, 9, 3, 5), DOUBLE, seed=2)]
    model, reduced = DistributedDataParallel(mlp(dtype=DOUBLE)), []
    optimizer = sgd(model)

    def counting(state, bucket):
        reduced.append(trainer.state.iteration)
        return allreduce_hook(None, bucket)

    def step(engine, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    model.register_comm_hook(None, counting)
    trainer = Engine(step)
    trained(trainer, data[rank], tb.GradientAccumulation(3))

    other = sgd(plain := mlp(dtype=DOUBLE))
    for pair in zip(big(data[0], 3), big(data[1], 3), strict=True):
        x, y = joined(pair)
        other.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        other.step()
    assert relative_error(model.module.state_dict(), plain.state_dict()) < 1e-13
    assert reduced == [3, 6]  # the short window is averaged without DDP


def ddp_without_accumulation(rank, folder):
    def run(*handlers):
        model = DistributedDataParallel(mlp(dtype=DOUBLE))
        trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy)
        trained(trainer, batches([(8, 3)[rank]] * 3, DOUBLE, seed=rank), *handlers)
        return model.state_dict()

    assert_identical(run(tb.SkipNonFinite()), run())


def ddp_gan(rank, folder):
    def run(wrap, data):
        made = scripts.dcgan(DOUBLE, wrap=wrap)
        scripts.with_handlers(made, data, tb.GradientAccumulation(2))
        return dict(enumerate(made.modules.parameters()))

    data = scripts.data((8, 3, 5, 7, 2, 6, 4, 4))
    both = [tuple(map(torch.cat, zip(*data[at : at + 2], strict=True))) for at in range(0, 8, 2)]
    assert relative_error(run(DistributedDataParallel, data[rank::2]), run(None, both)) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("function", [ddp_accumulates, ddp_without_accumulation, ddp_gan])
def test_two_ranks_make_one_big_batchs_update(function, tmp_path):
    assert on_ranks(function, tmp_path) == [0, 0]


@pytest.mark.parametrize("make", [tb.create_trainer, create_supervised_trainer])
@pytest.mark.parametrize("handler", [tb.MixedPrecision, lambda: tb.GradientAccumulation(2)])
def test_a_hook_that_clips_is_refused_and_one_that_masks_is_not(handler, make):
    def train(hook):
        (model := mlp())[0].weight.register_hook(hook)
        handler().attach(trainer := make(model, sgd(model), F.cross_entropy))
        trainer.run(batches())
        return model[0].weight

    with pytest.raises(RuntimeError, match=r"0\.weight of 'model' has a hook that clips"):
        train(lambda gradient: gradient.clamp(-1, 1))
    masked = train(lambda gradient: gradient * torch.tensor([0, 1, 1, 1]))
    assert (masked == mlp()[0].weight).all(0).tolist() == [True, False, False, False]


def test_gradients_that_the_step_adds_by_hand_are_refused():
    model = mlp()
    optimizer, weight = sgd(model), model[0].weight

    def step(engine, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        weight.grad += torch.autograd.grad(model(batch[0]).square().mean(), weight)[0]
        optimizer.step()

    with pytest.raises(RuntimeError, match=r"autograd\.grad, and changes \.grad by itself"):
        trained(step, batches(), tb.GradientAccumulation(2))
    assert_identical(model, mlp())


@pytest.mark.parametrize("clears", [False, True], ids=["FGM", "SAM"])
def test_a_step_along_the_gradient_between_two_passes_is_refused_under_accumulation(clears):
    def train(*handlers):
        model = mlp()
        optimizer, weight = sgd(model), model[0].weight

        def step(engine, batch):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            before = weight.data.clone()
            weight.data.add_(weight.grad.sign(), alpha=0.05)
            if clears:
                optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            weight.data.copy_(before)
            optimizer.step()

        trained(step, batches(), *handlers)
        return model.state_dict()

    with pytest.raises(RuntimeError, match="changes the weights between two backward passes"):
        train(tb.GradientAccumulation(2))
    torch.testing.assert_close(train(tb.SkipNonFinite()), train())


def test_a_gradient_that_the_step_drops_is_dropped_from_the_window():
    def weights_after(data, *handlers):
        optimizer = sgd(model := mlp().double())

        def step(engine, batch):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            model[0].weight.grad = None
            optimizer.step()

        trained(step, data, *handlers)
        return model.state_dict()

    data = batches((8, 3, 5, 7), DOUBLE)
    found = weights_after(data, tb.GradientAccumulation(2))
    assert relative_error(found, weights_after(big(data, 2))) < 1e-12


@pytest.mark.parametrize("body", ["left out", "not clipped", "frozen", "lr=0"])
def test_clipping_over_weights_that_no_optimizer_has_is_refused(body):
    def weights_after(data, *handlers):
        model = mlp().double()
        model[0].requires_grad_(body != "frozen")
        optimizer = torch.optim.SGD(model[-1].parameters(), 0.1)
        if body == "lr=0":
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0})
        clipped = model[-1] if body == "not clipped" else model

        def step(engine, batch):
            model.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1]).backward()
            nn.utils.clip_grad_norm_(clipped.parameters(), 0.01)
            optimizer.step()

        trained(step, data, *handlers)
        return model.state_dict()

    data = batches((8, 3, 5, 7), DOUBLE)
    if body == "left out":
        with pytest.raises(RuntimeError, match=r"no optimizer has.*requires_grad_"):
            weights_after(data, tb.GradientAccumulation(2))
    else:
        found = weights_after(data, tb.GradientAccumulation(2))
        assert relative_error(found, weights_after(big(data, 2))) < 1e-12


@pytest.mark.parametrize("divisor", [len, lambda y: (y > 0).sum(), lambda y: 100])
def test_gradients_may_be_divided_by_a_constant_but_not_by_a_batchs_count(divisor):
    def model_after(data, *handlers):
        optimizer = sgd(model := mlp())

        def step(engine, batch):
            optimizer.zero_grad()
            F.cross_entropy(model(batch[0]), batch[1], reduction="sum").backward()
            for weight in model.parameters():
                weight.grad /= divisor(batch[1])
            optimizer.step()

        trained(step, data, *handlers)
        return model.state_dict()

    data = batches([8] * 4)
    if divisor(data[0][1]) == 100:
        ours = model_after(data, tb.GradientAccumulation(4))
        assert relative_error(ours, model_after(big(data, 4))) < 1e-6
    else:
        with pytest.raises(RuntimeError, match="Divide the loss by it"):
            model_after(data, tb.GradientAccumulation(4))
