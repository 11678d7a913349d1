"""Correct scripts for control, graphs, tables and time series."""

import random
from collections import deque
from copy import deepcopy

import torch
from ignite.engine import Engine, Events
from sklearn.datasets import make_classification, make_friedman1, make_moons
from sklearn.metrics import average_precision_score
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader, default_collate

import ignite_tb_ext as tb

from .healthy_parts import (
    by_hand,
    digits,
    hits,
    mlp,
    predict,
    r_squared,
    split,
    update,
    with_ignite,
    with_tb,
)
from .script import Script, healthy


class Pole:
    """Poles that tip over unless they are pushed left or right. A state is an angle and a speed."""

    limit = 40

    @staticmethod
    def reset(count):
        return torch.empty(count, 2).uniform_(-0.2, 0.2)

    @staticmethod
    def step(state, action):
        """The next states, and which poles are still up."""
        angle, speed = state.T
        speed = speed + 0.3 * angle + 0.3 * (2 * action - 1) + 0.05 * torch.randn_like(speed)
        angle = angle + 0.2 * speed
        return torch.stack([angle, speed], 1), angle.abs() < 1

    @classmethod
    @torch.no_grad()
    def play(cls, act, count):
        """States, actions and rewards by time and episode. The reward is 1 for each step begun."""
        state, up, history = cls.reset(count), torch.ones(count, dtype=torch.bool), []
        while up.any() and len(history) < cls.limit:
            action = act(state)
            history.append((state, action, up.float()))
            moved, stays = cls.step(state, action)
            up = up & stays
            state = moved.where(up[:, None], state)
        return default_collate(history)


@healthy
def reinforce() -> Script:
    """REINFORCE without a baseline: the loss grows with the return, as episodes get longer."""
    policy = mlp(2, 16, 2)
    optimizer = Adam(policy.parameters(), 2e-3)

    def act(state):
        return torch.bernoulli(policy(state).softmax(1)[:, 1]).long()

    def step(engine, _):
        states, actions, rewards = Pole.play(act, 8)
        returns = rewards.flip(0).cumsum(0).flip(0)
        log_probs = Categorical(logits=policy(states)).log_prob(actions)
        return update(optimizer, -(log_probs * returns).sum(0).mean())

    def score():
        return Pole.play(act, 200)[2].sum(0).mean()

    return Script(Engine(step), range(40), 5, score, policy, optimizer)


@healthy
def dqn() -> Script:
    """DQN with a replay buffer: the loss jumps whenever the target network is refreshed."""
    model = mlp(2, 64, 64, 2)
    target = deepcopy(model).requires_grad_(False)
    optimizer = Adam(model.parameters(), 2e-3)
    replay, state = deque(maxlen=2000), Pole.reset(4)

    @torch.no_grad()
    def greedy(states):
        return model(states).argmax(1)

    def explore(epsilon):
        nonlocal state
        action = torch.where(torch.rand(4) < epsilon, torch.randint(2, (4,)), greedy(state))
        moved, up = Pole.step(state, action)
        replay.extend(zip(state, action, moved, up, strict=True))
        state = moved.where(up[:, None], Pole.reset(4))

    def step(engine, _):
        explore(max(0.2, 1 - engine.state.iteration / 400))
        states, actions, moved, up = default_collate(random.sample(replay, 64))
        values = model(states).gather(1, actions[:, None]).squeeze(1)
        return update(optimizer, F.smooth_l1_loss(values, 1 + 0.9 * up * target(moved).amax(1)))

    def score():
        return Pole.play(greedy, 200)[2].sum(0).mean()

    for _ in range(100):
        explore(1.0)
    trainer = Engine(step)

    @trainer.on(Events.ITERATION_COMPLETED(every=25))
    def refresh_target():
        target.load_state_dict(model.state_dict())

    return Script(trainer, range(100), 5, score, model, optimizer)


@healthy
def alternating_tasks() -> Script:
    """Odd epochs classify and even ones regress, with a far larger loss, while one head rests."""
    x, y = digits(flat=True)
    loaders = split(x, y, 3 * x.view(-1, 8, 8).sum(2))
    trunk = nn.Sequential(mlp(64, 128, 64), nn.ReLU())
    model = nn.ModuleDict({"trunk": trunk, "digit": nn.Linear(64, 10), "ink": nn.Linear(64, 8)})

    def digit_loss(batch):
        return F.cross_entropy(model.digit(trunk(batch[0])), batch[1])

    def ink_loss(batch):
        return F.l1_loss(model.ink(trunk(batch[0])), batch[2])

    def batch_loss(batch):
        return digit_loss(batch) if script.trainer.state.epoch % 2 else ink_loss(batch)

    def valid_loss(batch):
        return digit_loss(batch) + ink_loss(batch)

    def score():
        images, labels, _ = loaders[1].dataset.tensors
        return hits(predict(model.digit, predict(trunk, images)), labels)

    optimizer = Adam(model.parameters(), 2e-3)
    script = by_hand(model, optimizer, batch_loss, loaders, 9, score, valid_loss)
    return script


@healthy
def rare_expert() -> Script:
    """A mixture of experts routes each sample to one, and one expert is seldom chosen."""

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(8, 4)
            self.experts = nn.ModuleList(mlp(8, 32, 3) for _ in range(4))
            with torch.no_grad():  # it starts from the known centres of the clusters
                self.router.weight.copy_(torch.eye(4, 8))

        def forward(self, x):
            gate, choice = self.router(x).softmax(1).max(1)
            logits = x.new_zeros(len(x), 3)
            for index in choice.unique():
                rows = choice == index
                logits[rows] = gate[rows, None] * self.experts[index](x[rows])
            return logits

    cluster = torch.multinomial(torch.tensor([0.4, 0.3, 0.297, 0.003]), 4000, replacement=True)
    x = torch.randn(4000, 8)
    y = torch.einsum("ni,nij->nj", x[:, 4:], torch.randn(4, 4, 3)[cluster]).argmax(1)
    x[:, :4] = 0.3 * x[:, :4] + 4 * F.one_hot(cluster, 4)
    model = Mixture()
    return with_tb(model, Adam(model.parameters(), 5e-3), F.cross_entropy, split(x, y), 4)


@healthy
def full_batch_gcn() -> Script:
    """A GCN sees the whole graph in each epoch of one iteration, with labels for some nodes."""

    class Gcn(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 4)
            self.dropout = nn.Dropout(0.5)

        def forward(self, x, adjacency):
            return adjacency @ self.second(self.dropout((adjacency @ self.first(x)).relu()))

    y = torch.randint(4, (500,))
    x = torch.randn(500, 16) + F.one_hot(y, 16)
    edges = (torch.rand(500, 500) < torch.where(y[:, None] == y, 0.05, 0.005)).triu(1)
    adjacency = (edges | edges.T) + torch.eye(500)
    scale = adjacency.sum(1).rsqrt()
    adjacency = scale[:, None] * adjacency * scale
    known = torch.arange(500) < 250
    train, valid = ([(x, adjacency, y.where(nodes, -100))] for nodes in (known, ~known))
    model = Gcn()

    def score():
        return hits(predict(model, x, adjacency)[~known], y[~known])

    optimizer = Adam(model.parameters(), 1e-2, weight_decay=5e-4)
    return with_tb(model, optimizer, F.cross_entropy, (train, valid), 200, score)


@healthy
def batched_graphs() -> Script:
    """A GIN classifies graphs of many sizes, joined in one `edge_index` for each batch."""

    class Gin(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([mlp(3, 32, 32), mlp(32, 32, 32)])
            self.head = nn.Linear(32, 2)

        def forward(self, x, edge_index, graph):
            for layer in self.layers:
                x = layer(x.index_add(0, edge_index[1], x[edge_index[0]])).relu()
            sizes = graph.bincount()[:, None]
            return self.head(x.new_zeros(len(sizes), 32).index_add(0, graph, x) / sizes)

    def sample(label):
        """In graphs of class 1, nodes of one colour are more often joined."""
        colours = torch.randint(3, (random.randint(8, 16),))
        same = colours[:, None] == colours
        chance = torch.where(same, 0.45, 0.15) if label else 0.25
        edges = (torch.rand(same.shape) < chance).triu(1)
        return F.one_hot(colours, 3).float(), (edges | edges.T).nonzero().T, label

    def collate(graphs):
        nodes, edges, labels = zip(*graphs, strict=True)
        sizes = torch.tensor([len(x) for x in nodes])
        edges = [e + start for e, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)]
        return (
            torch.cat(nodes),
            torch.cat(edges, 1),
            torch.repeat_interleave(sizes),
            torch.tensor(labels),
        )

    graphs = [sample(i % 2) for i in range(2000)]
    train = DataLoader(graphs[:1600], 32, shuffle=True, collate_fn=collate)
    valid = DataLoader(graphs[1600:], 100, collate_fn=collate)
    model = Gin()

    def score():
        *inputs, labels = collate(valid.dataset)
        return hits(predict(model, *inputs), labels)

    return with_tb(model, Adam(model.parameters(), 3e-3), F.cross_entropy, (train, valid), 6, score)


def friedman(count):
    """Friedman's regression problem, standardised."""
    x, y = (torch.tensor(a).float() for a in make_friedman1(count, noise=1.0, random_state=0))
    return (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]


@healthy
def monte_carlo_dropout() -> Script:
    """Dropout is left on at validation on purpose, and the predictions of ten passes averaged."""
    train, valid = split(*friedman(2000))
    model = mlp(10, 64, 64, 1, dropout=0.1)

    @torch.no_grad()
    def sample(engine, batch):
        model.eval()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.train()
        return torch.stack([model(batch[0]) for _ in range(10)]).mean(0), batch[1]

    def score():
        return r_squared(*sample(None, valid.dataset.tensors))

    trainer = tb.create_trainer(model, Adam(model.parameters(), 3e-3), F.mse_loss)
    evaluator = Engine(sample)
    tb.WeightedMean(F.mse_loss).attach(evaluator, "loss")
    return Script(trainer, train, 7, score, evaluator=evaluator, valid_data=valid)


@healthy
def reduce_on_plateau() -> Script:
    """The loss levels off at the noise, and the learning rate is cut each time that it stalls."""
    loaders = split(*friedman(2000), batch_size=64)
    model = mlp(10, 32, 1)
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.2, patience=1, threshold=0.02)

    def score():
        x, y = loaders[1].dataset.tensors
        return r_squared(predict(model, x), y)

    script = with_ignite(model, optimizer, nn.MSELoss(), loaders, 20, score)

    @script.trainer.on(Events.EPOCH_COMPLETED)
    def adjust():
        scheduler.step(script.evaluator.state.metrics["loss"])

    return script


@healthy
def forecasting_in_order() -> Script:
    """Windows of a seasonal series come unshuffled, and the loss follows its waves of noise."""
    time = torch.arange(10_000.0)
    noise = (0.2 + 0.12 * torch.sin(time / 400)) * torch.randn_like(time)
    series = torch.sin(time * torch.pi / 12) + 0.5 * torch.sin(time * torch.pi / 84) + noise
    windows = series.unfold(0, 36, 4)
    loaders = split(windows[:, None, :32], windows[:, 32:], shuffle=False)
    model = nn.Sequential(
        nn.Conv1d(1, 8, 3),
        nn.GELU(),
        nn.Conv1d(8, 8, 3, dilation=2),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(8 * 26, 4),
    )

    def score():
        x, y = loaders[1].dataset.tensors
        return r_squared(predict(model, x), y)

    return with_ignite(model, Adam(model.parameters(), 2e-3), nn.HuberLoss(), loaders, 5, score)


@healthy
def imbalanced_labels() -> Script:
    """One label in fifty is positive, so many batches have none, and the loss is spiky."""
    x, y = make_classification(
        8000, 12, n_informative=6, weights=[0.98], flip_y=0, class_sep=1.5, random_state=0
    )
    loaders = split(torch.tensor(x).float(), torch.tensor(y).float()[:, None], batch_size=64)
    model = mlp(12, 32, 1)
    nn.init.constant_(model[-1].bias, -3.9)  # the log-odds of a positive

    def score():
        features, labels = loaders[1].dataset.tensors
        return average_precision_score(labels, predict(model, features))

    optimizer = AdamW(model.parameters(), 5e-3)
    return with_ignite(model, optimizer, nn.BCEWithLogitsLoss(), loaders, 4, score)


@healthy
def pairwise_ranking() -> Script:
    """Matrix factorisation with the BPR loss: sparse gradients, and a flat start at ln 2."""

    class Factors(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = (nn.Embedding(n, 8, sparse=True) for n in (300, 400))
            for table in self.parameters():
                nn.init.normal_(table, std=0.01)

        def forward(self, user, liked, other):
            return (self.users(user) * (self.items(liked) - self.items(other))).sum(1)

    taste = torch.randn(300, 4) @ torch.randn(4, 400)
    user, liked = (taste > taste.quantile(0.85, 1, keepdim=True)).nonzero().T
    order = torch.randperm(len(user))
    loaders = split(user[order], liked[order], batch_size=256)
    model = Factors()

    def margin(user, liked):
        return model(user, liked, torch.randint_like(liked, 400))

    def batch_loss(batch):
        return -F.logsigmoid(margin(*batch)).mean()

    def score():
        return (margin(*loaders[1].dataset.tensors) > 0).float().mean()

    optimizer = torch.optim.SparseAdam(model.parameters(), 2e-2)
    return by_hand(model, optimizer, batch_loss, loaders, 6, score)


@healthy
def normalizing_flow() -> Script:
    """RealNVP starts as the identity, and its negative log-likelihood falls through zero."""

    class Flow(nn.Module):
        def __init__(self):
            super().__init__()
            self.couplings = nn.ModuleList(mlp(1, 32, 2) for _ in range(4))
            for coupling in self.couplings:
                nn.init.zeros_(coupling[-1].weight)
                nn.init.zeros_(coupling[-1].bias)

        def forward(self, x):
            (kept, changed), log_det = x.chunk(2, 1), 0
            for coupling in self.couplings:
                log_scale, shift = coupling(kept).chunk(2, 1)
                kept, changed = changed * log_scale.tanh().exp() + shift, kept
                log_det = log_det + log_scale.tanh()
            prior = Normal(0.0, 1.0)
            return -(prior.log_prob(kept) + prior.log_prob(changed) + log_det).mean()

    x = torch.tensor(make_moons(4000, noise=0.08, random_state=0)[0]).float()
    loaders = split((x - x.mean(0)) / 3, batch_size=64)
    model = Flow()

    def score():
        return -predict(model, *loaders[1].dataset.tensors)

    optimizer = Adam(model.parameters(), 3e-3)
    return by_hand(model, optimizer, lambda batch: model(*batch), loaders, 7, score)
