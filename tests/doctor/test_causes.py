"""Each case builds a mistake or its correct twin: `(trainer, data)`, and maybe the epochs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.handlers import create_lr_scheduler_with_warmup
from ignite.metrics import Loss
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)

import ignite_tb_ext as tb
from ignite_tb_ext.engine.network import models_of
from tests.doctor.support import (
    QUIET,
    Net,
    by_hand,
    codes,
    descend,
    learnable,
    network,
    trainer_for,
)
from tests.support import CUDA, SIMULATED, joined

pytestmark = QUIET

CASES = []


def case(code, *, needs_run=False):
    """`needs_run` marks what a preflight of a few steps cannot show."""

    def add(build):
        CASES.append(pytest.param(build, code, needs_run, id=build.__name__))

    return add


def with_loss(loss_fn, model=None, data=None):
    model = model or network()
    return by_hand(model, lambda x, y, o: descend(loss_fn(model(x), y), o)), data or learnable(8)


def one_hot(y):
    return F.one_hot(y, 3).float()


def loader(x, y, **options):
    return DataLoader(TensorDataset(x, y), 32, **options)


def tokens(steps=10, count=6, padded=False):
    rows = torch.randint(1, 20, (count, 16, steps))
    if padded:
        rows = rows * (torch.arange(steps) < torch.randint(2, steps - 3, (count, 16, 1)))
    return list(rows)


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, **options)


# The loss.


@case("activation_before_loss")
def softmax_in_a_loss_that_is_written_out(bug):
    def loss_fn(scores, y):
        scores = scores.softmax(1) if bug else scores
        return -(scores.log_softmax(1) * one_hot(y)).sum(1).mean()

    return with_loss(loss_fn)


@case("activation_before_loss")
def relu_before_sigmoid(bug):
    last = F.relu if bug else torch.clone
    return with_loss(lambda s, y: F.binary_cross_entropy(last(s).sigmoid(), one_hot(y)))


@case("activation_before_loss")
def softmax_behind_dropout_and_a_clamp(bug):
    last = (lambda scores: scores.softmax(1)) if bug else torch.clone
    return with_loss(lambda s, y: F.cross_entropy(F.dropout(last(s), 0.1).clamp(-9, 9), y))


@case("not_log_probabilities")
def nll_on_probabilities(bug):
    return with_loss(lambda s, y: F.nll_loss(s.softmax(1) if bug else s.log_softmax(1), y))


@case("softmax_axis")
def softmax_of_one_score(bug):
    def loss_fn(score, y):
        return F.mse_loss(score.softmax(1) if bug else score.sigmoid(), one_hot(y)[:, :1])

    return with_loss(loss_fn, nn.Linear(4, 1))


@case("broadcast_loss")
def column_minus_vector(bug):
    return with_loss(lambda s, y: ((s if bug else s[:, 0]) - y).square().mean(), nn.Linear(4, 1))


@case("swapped_arguments")
def target_first(bug):
    order = -1 if bug else 1
    return with_loss(lambda s, y: F.binary_cross_entropy_with_logits(*(s, one_hot(y))[::order]))


@case("target_range")
def signs_for_labels(bug):
    return with_loss(
        lambda s, y: F.binary_cross_entropy_with_logits(s, one_hot(y) * (1 + bug) - 1 * bug)
    )


@case("target_range")
def cross_entropy_of_several_labels(bug):
    loss_fn = F.cross_entropy if bug else F.binary_cross_entropy_with_logits
    return with_loss(lambda s, y: loss_fn(s, 1 - one_hot(y)))


@case("target_range")
def relu_for_negative_targets(bug):
    return with_loss(lambda s, y: F.mse_loss(s.relu() if bug else s, 2 * one_hot(y) - 1))


@case("ignored_class")
def class_zero_ignored(bug):
    return with_loss(nn.CrossEntropyLoss(ignore_index=0 if bug else -100))


@case("detached_loss")
def loss_of_the_argmax(bug):
    def loss_fn(scores, y):
        wrong = F.mse_loss(scores.argmax(1).float(), y.float()).requires_grad_()
        return wrong if bug else F.cross_entropy(scores, y)

    return with_loss(loss_fn)


@case("detached_term")
def penalty_on_data(bug):
    model = network()

    def loss_fn(scores, y):
        weight = model.head.weight.data if bug else model.head.weight
        return F.cross_entropy(scores, y) + 0.01 * weight.norm() + 1.0

    return with_loss(loss_fn, model)


@case("unused_result")
def term_that_is_only_reported(bug):
    model = network()

    def step(x, y, optimizer):
        main, extra = F.cross_entropy(scores := model(x), y), F.mse_loss(scores, one_hot(y))
        total = main + extra
        descend(main if bug else total, optimizer)
        return total.item(), F.l1_loss(scores, one_hot(y)).item()

    return by_hand(model, step), learnable(8)


@case("unused_result")
def term_that_is_overwritten(bug):
    def loss_fn(scores, y):
        first = F.mse_loss(scores, one_hot(y))
        return F.cross_entropy(scores, y) + (0 if bug else first)

    return with_loss(loss_fn)


@case("view_for_permute")
def pixels_flattened_without_permuting(bug):
    def loss_fn(maps, y):
        maps = maps if bug else maps.permute(0, 2, 3, 1)
        return F.cross_entropy(maps.reshape(-1, 3), y.flatten())

    data = [(x, x.argmax(1)) for x in torch.randn(6, 8, 3, 5, 5)]
    return with_loss(loss_fn, nn.Conv2d(3, 3, 1), data)


@case("wrong_sign", needs_run=True)
def dice_not_subtracted(bug):
    def loss_fn(scores, y):
        dice = (scores.sigmoid() * y).sum() / (scores.sigmoid() + y).sum()
        return 20 * (dice if bug else 1 - dice)

    return with_loss(loss_fn, data=[(x, one_hot(y)) for x, y in learnable(40)])


# The step.


def with_step(step, optimizer=None, model=None, count=12):
    model = model or network()
    optimizer = optimizer and optimizer(model.parameters())
    trainer = by_hand(
        model, lambda x, y, o: step(F.cross_entropy(model(x), y), o), optimizer=optimizer
    )
    return trainer, learnable(count)


def accumulating(clears):
    counter = iter(range(1, 10_000))

    def step(loss, optimizer):
        loss.backward()
        if next(counter) % 4 == 0:
            optimizer.step()
            clears and optimizer.zero_grad(set_to_none=False)

    return with_step(step, count=16)


@case("stale_gradients")
def accumulation_that_never_clears(bug):
    return accumulating(clears=not bug)


@case("gradients_lost")
def step_forgotten(bug):
    def step(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        bug or optimizer.step()

    return with_step(step)


@case("gradients_lost")
def backward_forgotten(bug):
    def step(loss, optimizer):
        optimizer.zero_grad()
        bug or loss.backward()
        optimizer.step()

    return with_step(step)


@case("new_optimizer")
def optimizer_made_in_the_step(bug):
    model = network()

    def step(loss, optimizer):
        return descend(loss, torch.optim.Adam(model.parameters()) if bug else optimizer)

    return with_step(step, torch.optim.Adam, model)


@case("clipping_order")
def clipping_before_backward(bug):
    model = network()

    def step(loss, optimizer):
        optimizer.zero_grad()
        actions = loss.backward, lambda: clip_grad_norm_(model.parameters(), 1)
        for action in actions[:: -1 if bug else 1]:
            action()
        optimizer.step()

    return with_step(step, model=model)


@case("scaled_gradients")
def scaler_bypassed(bug):
    scaler = torch.amp.GradScaler("cpu", init_scale=4)

    def step(loss, optimizer):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if bug:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()

    return with_step(step)


@case("training_in_eval_mode")
def loaded_in_eval_mode(bug):
    return with_step(descend, model=nn.Sequential(nn.Dropout(0.1), network()).train(not bug))


@case("reseeded")
def seed_set_in_the_step(bug):
    model = nn.Sequential(nn.Dropout(0.1), network())

    def step(x, y, optimizer):
        bug and torch.manual_seed(0)
        return descend(F.cross_entropy(model(x), y), optimizer)

    return by_hand(model, step), learnable(8)


# The model.


def with_model(model, data=None, **options):
    return trainer_for(model, **options), data or learnable(8)


@case("unregistered_layer")
def parameter_that_was_scaled(bug):
    scale = nn.Parameter(torch.ones(4)).double() if bug else nn.Parameter(torch.ones(4))
    return with_model(Net(lambda n, x: n.body(x * n.scale.float()), body=network(), scale=scale))


@case("unregistered_layer")
def head_in_the_loss(bug):
    model = network()
    head = Net(lambda n, s, y: F.cross_entropy(s * n.scale, y), scale=nn.Parameter(torch.ones(3)))
    optimizer = torch.optim.SGD([*model.parameters(), *(() if bug else head.parameters())], 0.1)
    return by_hand(
        model, lambda x, y, o: descend(head(model(x), y), o), optimizer=optimizer
    ), learnable(8)


@case("no_activation")
def result_of_relu_dropped(bug):
    def run(net, x):
        active = F.relu(hidden := net.first(x))
        return net.second(hidden if bug else active)

    return with_model(Net(run, first=nn.Linear(4, 16), second=nn.Linear(16, 3)))


@case("identical_units")
def constant_weights(bug):
    model = network()
    for layer in (model.body, model.head) if bug else (model.head,):
        nn.init.constant_(layer.weight, 0.1), nn.init.zeros_(layer.bias)
    return with_model(model)


@case("shared_layer")
def list_times_two(bug):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
    return with_model(nn.Sequential(*(blocks[:1] * 2 if bug else blocks), nn.Linear(4, 3)))


@case("shared_layer")
def one_batch_norm_after_two_layers(bug):
    first = nn.BatchNorm1d(8)
    second = first if bug else nn.BatchNorm1d(8)
    return with_model(
        nn.Sequential(nn.Linear(4, 8), first, nn.ReLU(), nn.Linear(8, 8), second, nn.Linear(8, 3))
    )


@case("wrong_setting")
def share_to_keep(bug):
    return with_model(nn.Sequential(nn.Dropout(0.9 if bug else 0.1), network()))


@case("wrong_setting")
def momentum_of_tensorflow(bug):
    return with_model(nn.Sequential(nn.BatchNorm1d(4, momentum=0.99 if bug else 0.01), network()))


@case("wrong_setting")
def decay_of_adamw(bug):
    kind = torch.optim.Adam if bug else torch.optim.AdamW
    return with_step(descend, lambda parameters: kind(parameters, weight_decay=0.1))


@case("not_frozen")
def attribute_of_a_module(bug):
    model = network()
    setattr(model.body, "requires_grad", False) if bug else model.body.requires_grad_(False)
    return with_model(model)


def sequences(steps=5):
    return loader(x := torch.randn(192, steps, 8), x[:, -1, :3].argmax(1))


@case("samples_mixed")
def attention_over_the_batch(bug):
    def run(net, x):
        x = net.embed(x).transpose(0, 1) if bug else net.embed(x)
        x = (x @ x.transpose(1, 2)).softmax(-1) @ x
        return net.head(x.mean(0 if bug else 1))

    return with_model(Net(run, embed=nn.Linear(8, 8), head=nn.Linear(8, 3)), sequences())


@case("samples_mixed")
def positions_by_sample(bug):
    def run(net, x):
        x = x + (net.table[: len(x), None] if bug else net.table[None, : x.shape[1]])
        return net.head(net.block(x)[:, -1])

    table = nn.Parameter(torch.randn(50, 8))
    return with_model(Net(run, table=table, block=encoder(), head=nn.Linear(8, 3)), sequences())


@case("samples_mixed")
def batch_first_with_as_many_steps_as_samples(bug):
    layers = {"rnn": nn.LSTM(8, 8, batch_first=not bug), "head": nn.Linear(8, 3)}
    return with_model(Net(lambda n, x: n.head(n.rnn(x)[0][:, -1]), **layers), sequences(32))


@case("sees_future")
def float_mask_of_ones(bug):
    def run(net, x):
        mask = torch.full((9, 9), 1.0 if bug else -torch.inf, device=x.device).triu(1)
        return net.head(net.block(net.embed(x), mask)).transpose(1, 2)

    model = Net(run, embed=nn.Embedding(20, 8), block=encoder(), head=nn.Linear(8, 20))
    return with_model(model, [(rows[:, :-1], rows[:, 1:]) for rows in tokens()])


@case("view_for_permute")
def heads_split_by_view(bug):
    def run(net, x):
        x = net.embed(x)
        x = x.view(-1, 2, 5, 4) if bug else x.view(-1, 5, 2, 4).transpose(1, 2)
        return net.head(F.scaled_dot_product_attention(x, x, x).mean(2).flatten(1))

    return with_model(Net(run, embed=nn.Linear(8, 8), head=nn.Linear(8, 3)), sequences())


@case("softmax_axis")
def attention_normalised_over_the_queries(bug):
    def run(net, x):
        weights = (net.embed(x) @ x.transpose(1, 2)).softmax(1 if bug else 2)
        return net.head((F.dropout(weights, 0.1, net.training) @ x)[:, -1])

    return with_model(Net(run, embed=nn.Linear(8, 8), head=nn.Linear(8, 3)), sequences())


@case("softmax_axis")
def pooling_weights_normalised_over_the_features(bug):
    def run(net, x):
        return net.head((net.score(x).softmax(2 if bug else 1) * x).sum(1))

    return with_model(Net(run, score=nn.Linear(8, 8), head=nn.Linear(8, 3)), sequences())


@case("input_drowned", needs_run=True)
def embeddings_far_smaller_than_positions(bug):
    def run(net, x):
        hidden = net.embed(x) * (1e-3 if bug else 1) + net.table
        return net.head(net.norm(hidden).flatten(1))

    layers = {"embed": nn.Embedding(20, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(80, 3)}
    model = Net(run, table=nn.Buffer(torch.randn(1, 10, 8)), **layers)
    return with_model(model, [(rows, rows[:, 1] % 3) for rows in tokens(count=130)], lr=0.05)


@case("no_gradient")
def layer_whose_result_is_dropped(bug):
    def run(net, x):
        hidden = net.extra(x).tanh()
        return net.body(x if bug else x + hidden)

    return with_model(Net(run, extra=nn.Linear(4, 4), body=network()), learnable(60))


@case("first_step_only")
def first_output_of_a_recurrent_layer(bug):
    layers = {"rnn": nn.GRU(8, 8, batch_first=True), "head": nn.Linear(8, 3)}
    return with_model(
        Net(lambda n, x: n.head(n.rnn(x)[0][:, 0 if bug else -1]), **layers), sequences()
    )


@case("sees_future")
def sequence_first_and_bidirectional(bug):
    layers = {"embed": nn.Embedding(20, 8), "rnn": nn.GRU(8, 4 if bug else 8, bidirectional=bug)}
    model = Net(
        lambda n, x: n.head(n.rnn(n.embed(x))[0]).flatten(0, 1), head=nn.Linear(8, 20), **layers
    )
    return with_model(model, [(rows.T[:-1], rows.T[1:].flatten()) for rows in tokens()])


@case("sees_future")
def forecast_with_centred_convolution(bug):
    def run(net, x):
        return net.conv(F.pad(x.transpose(1, 2), (1, 1) if bug else (2, 0))).transpose(1, 2)

    data = [(x[:, :-1], x[:, 1:]) for x in torch.randn(6, 16, 12, 2)]
    return with_model(Net(run, conv=nn.Conv1d(2, 2, 3)), data, loss_fn=F.mse_loss)


def text_classifier(*, masks=True, positions=True):
    def run(net, x):
        hidden = net.embed(x) + (net.table if positions else 0 * net.table)
        hidden = net.block(hidden, src_key_padding_mask=x == 0 if masks else None)
        return net.head(hidden[:, 0])

    layers = {"embed": nn.Embedding(20, 8), "block": encoder(), "head": nn.Linear(8, 3)}
    model = Net(run, table=torch.randn(10, 8), **layers)
    return with_model(model, [(rows, rows[:, 1] % 3) for rows in tokens(padded=True)])


@case("padding_not_masked")
def attention_to_padding(bug):
    return text_classifier(masks=not bug)


@case("order_ignored")
def no_positional_encoding(bug):
    return text_classifier(positions=not bug)


@case("padding_not_masked")
def padding_in_the_loss(bug):
    model = Net(lambda n, x: n.embed(x).transpose(1, 2), embed=nn.Embedding(20, 20))
    loss_fn = nn.CrossEntropyLoss(ignore_index=-100 if bug else 0)
    return with_model(
        model, [(rows[:, :-1], rows[:, 1:]) for rows in tokens(padded=True)], loss_fn=loss_fn
    )


# The data.


@case("not_shuffled", needs_run=True)
def sampler_without_its_epoch(bug):
    data = TensorDataset(*joined(learnable(4)))
    trainer, _ = with_step(descend)
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    bug or trainer.on(Events.EPOCH_STARTED)(lambda engine: sampler.set_epoch(engine.state.epoch))
    return trainer, DataLoader(data, 32, sampler=sampler), 2


@case("repeated_samples")
def index_ignored(bug):
    x, y = joined(learnable(10))
    return with_model(network(), loader(x[:1].expand_as(x) if bug else x, y))


@case("constant_targets")
def labels_divided_to_zero(bug):
    x, y = joined(learnable(6))
    return with_model(network(), loader(x, y // 255 if bug else y))


@case("constant_targets")
def all_labels_masked(bug):
    return with_model(network(), [(x, y * 0 - 100 if bug else y) for x, y in learnable(8)])


class Stream(IterableDataset):
    def __init__(self, is_split):
        self.samples, self.is_split = list(zip(*joined(learnable(10)), strict=True)), is_split

    def __iter__(self):
        worker = get_worker_info()
        own = self.samples[worker.id :: 2] if self.is_split else self.samples
        return (own[at] for at in torch.randperm(len(own)))


@case("repeated_samples")
def each_worker_has_all_samples(bug):
    return trainer_for(network()), DataLoader(Stream(not bug), 32, num_workers=2)


@case("wrong_labels", needs_run=True)
def a_third_of_the_labels_at_random(bug):
    y = torch.randint(10, (1280,))
    x = F.one_hot(y) + 0.2 * torch.randn(1280, 10)
    y = y.where(torch.rand(1280) > 0.33 * bug, torch.randint_like(y, 10))
    return *with_model(nn.Linear(10, 10), loader(x, y, shuffle=True), lr=1), 10


@case("data_scale")
def prices_in_full(bug):
    data = [(x, (3e5 if bug else 1) * (2 + x[:, :1] * x[:, 1:2])) for x, _ in learnable(8)]
    return with_model(nn.Linear(4, 1), data, lr=1e-4, loss_fn=F.mse_loss)


def validated(trainer, model, data, evaluator=None):
    evaluator = evaluator or tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    tb.Validate(evaluator, data).attach(trainer)
    return trainer


@case("validation_differs")
def normalised_only_in_the_training_step(bug):
    model, raw = network(), lambda data: [(x / 4 + 3, y) for x, y in data]
    trainer = by_hand(model, lambda x, y, o: descend(F.cross_entropy(model(4 * (x - 3)), y), o))
    evaluator = Engine(lambda engine, batch: model(batch[0] if bug else 4 * (batch[0] - 3)))
    return validated(trainer, model, raw(learnable(2, seed=2)), evaluator), raw(learnable(8))


@case("validation_differs", needs_run=True)
def augmented_validation(bug):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + bug * torch.randn_like(x) / 10, y

    (x, y), model = joined(learnable(8)), nn.Sequential(nn.Flatten(), network())
    x = x.view(-1, 1, 2, 2)
    valid = DataLoader(Noisy(x[:64], y[:64]), 32)
    return validated(trainer_for(model), model, valid), loader(x[64:], y[64:]), 2


@case("validation_leak")
def training_step_as_evaluator(bug):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y, optimizer):
        return descend(F.cross_entropy(model(x), y), optimizer)

    evaluator = Engine(lambda engine, batch: step(*batch, optimizer)) if bug else None
    trainer = by_hand(model, step, optimizer=optimizer)
    return validated(trainer, model, learnable(2, seed=2), evaluator), learnable(8)


@case("validating_in_train_mode")
def dropout_made_in_forward(bug):
    def run(net, x):
        return net.body((nn.Dropout(0.1) if bug else net.dropout)(x))

    model = Net(run, body=network(), dropout=nn.Dropout(0.1))
    return validated(trainer_for(model), model, learnable(2, seed=2)), learnable(8)


@case("validating_other_model", needs_run=True)
def evaluator_of_a_copy(bug):
    model = network()
    evaluated = copy.deepcopy(model) if bug else model
    return validated(trainer_for(model), evaluated, learnable(2, seed=2)), learnable(30), 3


# The schedule.


def scheduled(make, event, with_loss=False):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer, scheduler = tb.create_trainer(model, optimizer, F.cross_entropy), make(optimizer)
    if with_loss:
        trainer.on(event)(lambda engine: scheduler.step(engine.state.output))
    else:
        trainer.on(event)(lambda: scheduler.step())
    return trainer, learnable(12), 6


def cadence(each_batch):
    return Events.ITERATION_COMPLETED if each_batch else Events.EPOCH_COMPLETED


@case("wrong_schedule")
def exponential_decay_at_each_batch(bug):
    return scheduled(lambda o: lr_scheduler.ExponentialLR(o, 0.5), cadence(bug))


@case("wrong_schedule")
def two_milestones_at_each_batch(bug):
    return scheduled(lambda o: lr_scheduler.MultiStepLR(o, [4, 5]), cadence(bug))


@case("wrong_schedule")
def plateau_at_each_batch(bug):
    return scheduled(lr_scheduler.ReduceLROnPlateau, cadence(bug), with_loss=True)


@case("wrong_schedule", needs_run=True)
def loss_for_the_epoch(bug):
    kind = (lambda o: lr_scheduler.StepLR(o, 2)) if bug else lr_scheduler.ReduceLROnPlateau
    return scheduled(kind, cadence(False), with_loss=True)


@case("wrong_schedule", needs_run=True)
def warm_up_stepped_each_epoch(bug):
    return scheduled(lambda o: lr_scheduler.LinearLR(o, 0.01, total_iters=40), cadence(not bug))


@case("wrong_schedule")
def warm_up_that_nothing_refers_to(bug):
    trainer, data = with_model(network())
    (stepper,) = tb.Run(trainer).handlers(tb.Network)
    scheduler = lr_scheduler.LinearLR(stepper.optimizers[0], 0.01)
    bug or tb.Schedule(scheduler).attach(trainer)
    return trainer, data


@case("wrong_schedule", needs_run=True)
def scheduler_of_an_earlier_optimizer(bug):
    def make(optimizer):
        earlier = torch.optim.SGD(optimizer.param_groups[0]["params"], 0.1)
        return lr_scheduler.StepLR(earlier if bug else optimizer, 3)

    return scheduled(make, cadence(False))


@case("wrong_schedule", needs_run=True)
def decay_by_hand_that_compounds(bug):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer, group = tb.create_trainer(model, optimizer, F.cross_entropy), optimizer.param_groups[0]

    @trainer.on(Events.ITERATION_COMPLETED)
    def decay(engine):
        group["lr"] = (group["lr"] if bug else 0.1) * 0.9**engine.state.epoch

    return trainer, learnable(20), 12


@pytest.mark.parametrize("every", [4, None])
@pytest.mark.parametrize("warm_up", [10, 40])
def test_ignites_warm_up_before_a_scheduler_of_torchs_is_no_finding(warm_up, every):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 90)
    trainer.on(Events.ITERATION_STARTED)(create_lr_scheduler_with_warmup(decay, 0.0, warm_up))
    (doctor := tb.Doctor(every=every)).attach(trainer)
    trainer.run(learnable(30), 3)
    assert doctor.findings == []


def test_the_end_of_a_short_cosine_is_no_warm_up():
    trainer, _, _ = scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 48), cadence(True))
    (doctor := tb.Doctor()).attach(trainer)
    trainer.run(learnable(12), 4)
    assert "wrong_schedule" not in [finding.code for finding in doctor.findings]


def test_the_steps_of_an_earlier_run_say_nothing_of_a_schedulers_cadence():
    trainer, data, _ = scheduled(lambda o: lr_scheduler.CosineAnnealingLR(o, 200), cadence(True))
    trainer.run(data, 12)
    assert not tb.preflight(trainer, data, verbose=False)


@pytest.mark.parametrize(("build", "code", "needs_run"), CASES)
@pytest.mark.matrix
def test_the_cause_is_named_first_and_its_twin_gets_nothing(build, code, needs_run):
    assert codes(*build(True))[:1] == [code]
    assert codes(*build(False)) == []


@pytest.mark.parametrize(("build", "code", "needs_run"), CASES)
@pytest.mark.matrix
def test_preflight_finds_it_too_unless_it_takes_a_run(build, code, needs_run):
    def found(bug):
        return [finding.code for finding in tb.preflight(*build(bug)[:2], verbose=False)]

    assert found(True)[:1] == ([] if needs_run else [code])
    assert found(False) == []


# These have tensors outside their models, which would stay behind.
ON_THE_CPU = {
    "attention_to_padding",
    "no_positional_encoding",
    "head_in_the_loss",
    "parameter_that_was_scaled",
    "scaler_bypassed",
}


@pytest.mark.parametrize("device", [CUDA, SIMULATED], indirect=True)
@pytest.mark.parametrize(
    ("build", "code", "needs_run"), [c for c in CASES if c.id not in ON_THE_CPU]
)
def test_the_cause_is_named_on_an_accelerator(build, code, needs_run, device):
    def move(engine):
        engine.state.batch = [part.to(device) for part in engine.state.batch]

    trainer, *run = build(True)
    for engine in (trainer, *tb.Run(trainer).evaluators.values()):
        engine.add_event_handler(Events.GET_BATCH_COMPLETED, move)
        for model in models_of(engine).values():
            if device == "sim" and any(isinstance(m, nn.RNNBase) for m in model.modules()):
                pytest.skip("the simulated device has no recurrent kernels")
            model.to(device)
    assert codes(trainer, *run)[:1] == [code]


def test_class_labels_that_look_like_padded_rows_are_no_padding():
    labels = torch.tensor([1, 2, 1, 2, 1, 2, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0])  # as 4 rows of 4
    data = [(torch.randn(16, 4), labels) for _ in range(8)]
    found = tb.preflight(trainer_for(nn.Linear(4, 3)), data, verbose=False)
    assert "padding_not_masked" not in [finding.code for finding in found]
