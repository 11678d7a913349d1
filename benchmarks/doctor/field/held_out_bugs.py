"""Held-out bugs from public reports, written without sight of the doctor's checks."""

import torch
from ignite.engine import Events
from ignite.metrics import Accuracy
from sklearn.datasets import load_diabetes, make_classification, make_friedman1
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

import ignite_tb_ext as tb

from .held_out_parts import (
    LETTERS,
    UNet,
    accuracy,
    convnet,
    dict_loader,
    digits,
    discs,
    hits,
    infer,
    loader,
    mlp,
    overlap,
    r_squared,
    split,
    supervised,
    text,
    update,
    with_own_loss,
)
from .script import Script, bug

# The loss


@bug("loss", "https://github.com/jindongwang/Deep-learning-activity-recognition/issues/10")
def h_softmax_before_cross_entropy(buggy: bool) -> Script:
    """The network ends in a softmax, and the loss applies another."""
    train, valid = digits()
    model = mlp(64, 64, 32, 10)
    if buggy:
        model.append(nn.Softmax(dim=1))
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    return supervised("ignite", model, optimizer, nn.CrossEntropyLoss(), loader(train), valid, 7)


@bug("loss", "https://github.com/pytorch/pytorch/issues/16045")
def h_column_against_flat_targets(buggy: bool) -> Script:
    """Predictions are a column and targets are flat, so the squared error is over all pairs."""
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_diabetes(return_X_y=True))
    x, y = x / x.std(0), (y - y.mean()) / y.std()
    train, valid = split(x, y if buggy else y[:, None])
    model = mlp(10, 32, 1)
    optimizer = Adam(model.parameters(), 1e-3)

    def score():
        return r_squared(infer(model, valid[0]).flatten(), valid[1].flatten())

    return supervised("hand", model, optimizer, nn.MSELoss(), loader(train, 16), valid, 12, score)


@bug("loss", "https://github.com/microsoft/ProDA/issues/43")
def h_divergence_of_probabilities(buggy: bool) -> Script:
    """In distillation, `kl_div` gets the student's probabilities in place of their logarithms."""
    (x, y), (valid_x, valid_y) = digits()
    teacher = mlp(64, 128, 10)
    teacher_optimizer = Adam(teacher.parameters(), 1e-2)
    for _ in range(60):
        update(teacher_optimizer, F.cross_entropy(teacher(x), y))
    student = mlp(64, 32, 10)

    def loss_fn(logits, teacher_logits):
        guess = (logits / 2).softmax(1) if buggy else (logits / 2).log_softmax(1)
        return 4 * F.kl_div(guess, (teacher_logits / 2).softmax(1), reduction="batchmean")

    def score():
        return accuracy(student, valid_x, valid_y)

    data, valid = loader((x, infer(teacher, x))), (valid_x, infer(teacher, valid_x))
    optimizer = Adam(student.parameters(), 3e-3)
    return supervised("library", student, optimizer, loss_fn, data, valid, 7, score)


@bug("loss", "https://github.com/ScrollPrize/villa/issues/1488")
def h_dice_of_logits(buggy: bool) -> Script:
    """The Dice term beside the binary cross-entropy is computed from logits, with no sigmoid."""
    train, valid = split(*discs(640))
    model = UNet()

    def loss_fn(logits, masks):
        soft = logits if buggy else logits.sigmoid()
        dice = (2 * (soft * masks).sum() + 1) / (soft.sum() + masks.sum() + 1)
        return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice

    def score():
        return overlap(model, *valid)

    optimizer = Adam(model.parameters(), 3e-3)
    return supervised("library", model, optimizer, loss_fn, loader(train, 16), valid, 7, score)


@bug("loss", "https://github.com/wdndev/tiny-llm-zh/issues/10")
def h_labels_shifted_twice(buggy: bool) -> Script:
    """The data shifts the labels by one token for a language model that shifts them itself."""
    from transformers import LlamaConfig, LlamaForCausalLM

    train, valid = text(17, 1200)
    config = LlamaConfig(
        vocab_size=len(LETTERS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config)

    def batches(ids, shuffle):
        labels = ids[:, 1:] if buggy else ids[:, :-1]
        return dict_loader(16, shuffle, input_ids=ids[:, :-1], labels=labels)

    def score():
        return hits(infer(model, valid[:, :-1]).logits, valid[:, 1:])

    optimizer = AdamW(model.parameters(), 3e-3)
    return with_own_loss(model, optimizer, batches(train, True), batches(valid, False), 3, score)


# The step


@bug("step", "https://github.com/wz0919/waypoint-predictor/issues/4")
def h_gradients_never_cleared(buggy: bool) -> Script:
    """The step has no `zero_grad`, so each update uses the sum of all gradients so far."""
    train, valid = digits()
    model = convnet()
    optimizer = AdamW(model.parameters(), 3e-3)

    def step(engine, batch):
        model.train()
        if not buggy:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    return supervised(step, model, optimizer, F.cross_entropy, loader(train), valid, 6)


@bug("step", "https://github.com/pytorch/tutorials/issues/1624")
def h_left_in_eval_mode(buggy: bool) -> Script:
    """Nothing goes back to train mode after validation, so from the second epoch there is no
    dropout and batch norm is frozen. The score is the negative validation loss."""
    (x, y), valid = digits()
    model = convnet(dropout=0.5)
    optimizer = Adam(model.parameters(), 5e-3)

    def step(engine, batch):
        if not buggy:
            model.train()
        return update(optimizer, F.cross_entropy(model(batch[0]), batch[1]))

    def score():
        return -F.cross_entropy(infer(model, valid[0]), valid[1])

    data = loader((x[:480], y[:480]))
    script = supervised(step, model, optimizer, F.cross_entropy, data, valid, 20, score)
    valid_data, script.valid_data = script.valid_data, None
    script.trainer.on(Events.EPOCH_COMPLETED)(lambda: script.evaluator.run(valid_data))
    return script


@bug("step", "https://github.com/bytetriper/RAE/issues/67")
def h_accumulation_cleared_each_batch(buggy: bool) -> Script:
    """Gradients are cleared before every micro-batch, so an update sees only the last of four."""
    train, valid = digits()
    model = mlp(64, 64, 10)
    optimizer = AdamW(model.parameters(), 5e-3)

    def step(engine, batch):
        model.train()
        position = (engine.state.iteration - 1) % 4
        if buggy or position == 0:
            optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        (loss / 4).backward()
        if position == 3:
            optimizer.step()
        return loss.item()

    return supervised(step, model, optimizer, F.cross_entropy, loader(train, 12), valid, 4)


@bug("step", "https://github.com/pytorch/examples/issues/1196")
def h_clipped_while_scaled(buggy: bool) -> Script:
    """Gradients are clipped while they still carry the loss scale, and are tiny once unscaled."""
    train, valid = digits()
    model = convnet()
    optimizer = SGD(model.parameters(), 0.03, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu")

    def step(engine, batch):
        model.train()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        if not buggy:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return supervised(step, model, optimizer, F.cross_entropy, loader(train), valid, 6)


@bug("step", "https://github.com/zdebruine/MMVAE/issues/39")
def h_decoder_not_in_optimizer(buggy: bool) -> Script:
    """An autoencoder's optimizer is given the encoder's parameters and not the decoder's."""
    train, valid = (images.flatten(1) for images, _ in digits())
    encoder, decoder = mlp(64, 64, 12), mlp(12, 64, 64)
    model = nn.Sequential(encoder, decoder)
    optimizer = Adam((encoder if buggy else model).parameters(), 3e-3)

    def score():
        return r_squared(infer(model, valid), valid)

    data = loader((train, train))
    return supervised("ignite", model, optimizer, nn.MSELoss(), data, (valid, valid), 8, score)


# The model


@bug("model", "https://github.com/pytorch/pytorch/issues/715")
def h_layers_in_plain_list(buggy: bool) -> Script:
    """The hidden layers are kept in a Python list, so they are not among the parameters."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            layers = [nn.Linear(64, 64) for _ in range(3)]
            self.hidden = layers if buggy else nn.ModuleList(layers)
            self.head = nn.Linear(64, 10)

        def forward(self, images):
            x = images.flatten(1)
            for layer in self.hidden:
                x = layer(x).relu()
            return self.head(x)

    train, valid = digits()
    model = Network()
    optimizer = Adam(model.parameters(), 3e-3)
    return supervised("library", model, optimizer, nn.CrossEntropyLoss(), loader(train), valid, 7)


@bug("model", "https://github.com/Exorust/TorchLeet/issues/5")
def h_attention_across_the_batch(buggy: bool) -> Script:
    """A transformer layer without `batch_first` gets batch-first input, and so attends to other
    samples in place of other positions."""

    class RowTransformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(8, 32)
            self.positions = nn.Parameter(0.2 * torch.randn(8, 32))
            self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=not buggy)
            self.head = nn.Linear(32, 10)

        def forward(self, images):
            return self.head(self.encoder(self.embed(images[:, 0]) + self.positions).mean(1))

    train, valid = digits()
    model = RowTransformer()
    optimizer = AdamW(model.parameters(), 3e-3)
    return supervised("ignite", model, optimizer, nn.CrossEntropyLoss(), loader(train), valid, 6)


@bug("model", "https://github.com/rixwew/pytorch-fm/issues/21")
def h_dropout_ignores_mode(buggy: bool) -> Script:
    """Functional dropout is not told the module's mode, so it also drops during evaluation."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])
            self.head = nn.Linear(64, 10)

        def forward(self, images):
            x = images.flatten(1)
            for layer in self.hidden:
                x = layer(x).relu()
                x = F.dropout(x, 0.4) if buggy else F.dropout(x, 0.4, self.training)
            return self.head(x)

    train, valid = digits()
    model = Network()
    optimizer = Adam(model.parameters(), 3e-3)
    return supervised("library", model, optimizer, nn.CrossEntropyLoss(), loader(train), valid, 8)


@bug("model", "https://github.com/zamanzadeh/CARLA/issues/16")
def h_view_in_place_of_transpose(buggy: bool) -> Script:
    """A series is made channels-first by `view`, which mixes up its time steps and sensors."""

    class SensorNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(
                nn.Conv1d(6, 16, 5), nn.ReLU(), nn.Conv1d(16, 16, 5), nn.ReLU()
            )
            self.head = nn.Linear(16, 6)

        def forward(self, series):
            rows, steps, sensors = series.shape
            x = series.view(rows, sensors, steps) if buggy else series.transpose(1, 2)
            return self.head(self.features(x).mean(2))

    # The class is the sensor that oscillates.
    labels = torch.randint(6, (1600,))
    waves = torch.sin(0.6 * torch.arange(32) + 6.28 * torch.rand(1600, 1))
    series = waves[:, :, None] * F.one_hot(labels)[:, None] + 0.7 * torch.randn(1600, 32, 6)
    train, valid = split(series, labels)
    model = SensorNetwork()
    optimizer = Adam(model.parameters(), 3e-3)
    return supervised("hand", model, optimizer, nn.CrossEntropyLoss(), loader(train), valid, 8)


@bug("model", "https://github.com/pytorch/tutorials/issues/2478")
def h_no_causal_mask(buggy: bool) -> Script:
    """A language model has no causal mask and reads its targets off its input. The validation loss
    looks excellent; the score predicts each letter from the earlier ones alone."""

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.letters, self.positions = nn.Embedding(len(LETTERS), 48), nn.Embedding(12, 48)
            self.encoder = nn.TransformerEncoderLayer(48, 4, 96, dropout=0.0, batch_first=True)
            self.head = nn.Linear(48, len(LETTERS))

        def forward(self, ids):
            length = ids.shape[1]
            mask = None if buggy else nn.Transformer.generate_square_subsequent_mask(length)
            x = self.letters(ids) + self.positions(torch.arange(length))
            return self.head(self.encoder(x, mask)).transpose(1, 2)

    train, valid = ((ids[:, :-1], ids[:, 1:]) for ids in text(13, 2400))
    model = LanguageModel()

    def score():
        logits = [infer(model, valid[0][:, :end])[:, :, -1] for end in range(1, 13)]
        return hits(torch.stack(logits, 1), valid[1])

    optimizer = AdamW(model.parameters(), 5e-3)
    return supervised("library", model, optimizer, F.cross_entropy, loader(train), valid, 4, score)


# The data


@bug("data", "https://github.com/pytorch/vision/issues/6753")
def h_image_flipped_without_mask(buggy: bool) -> Script:
    """The random flip is applied to the image and not to its mask."""
    (images, masks), valid = split(*discs(640))
    flip = v2.RandomHorizontalFlip()

    class Flipped(Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            if buggy:
                return flip(images[index]), masks[index]
            return flip(torch.stack([images[index], masks[index]])).unbind()

    def score():
        return overlap(model, *valid)

    model = UNet()
    optimizer = Adam(model.parameters(), 5e-3)
    data = DataLoader(Flipped(), 16, shuffle=True)
    return supervised("ignite", model, optimizer, nn.BCEWithLogitsLoss(), data, valid, 7, score)


@bug("data", "https://github.com/JeasunLok/ResNet-pytorch/issues/1")
def h_validation_not_normalized(buggy: bool) -> Script:
    """Training images are normalized and validation images are not."""
    (x, y), (valid_x, valid_y) = digits()
    normalize = v2.Normalize([x.mean().item()], [x.std().item()])
    valid = valid_x if buggy else normalize(valid_x), valid_y
    model = convnet()
    optimizer = SGD(model.parameters(), 0.02, momentum=0.9)
    data = loader((normalize(x), y))
    return supervised("library", model, optimizer, nn.CrossEntropyLoss(), data, valid, 6)


@bug("data", "https://github.com/Deci-AI/super-gradients/issues/416")
def h_sorted_by_class_unshuffled(buggy: bool) -> Script:
    """The samples are stored class by class, and the training loader does not shuffle them."""
    (x, y), valid = digits()
    order = y.argsort(stable=True)
    data = loader((x[order], y[order]), shuffle=not buggy)
    model = convnet()
    optimizer = SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=1e-4)
    return supervised("ignite", model, optimizer, nn.CrossEntropyLoss(), data, valid, 6)


@bug("data", "https://github.com/vc1492a/henosis/issues/12")
def h_oversampled_before_split(buggy: bool) -> Script:
    """The rare class is oversampled before the split, so its validation rows are also trained on.
    The score is minus the gap between the balanced accuracy there and on fresh rows."""
    x, y = make_classification(4000, n_informative=10, weights=[0.9], flip_y=0.05, class_sep=0.7)
    x, y = torch.tensor(x, dtype=torch.float32), torch.tensor(y)
    known, fresh = split(x, y, share=0.25)

    def oversample(x, y):
        copies = torch.where(y == 1, 7, 1)
        return x.repeat_interleave(copies, 0), y.repeat_interleave(copies)

    train, valid = split(*(oversample(*known) if buggy else known))
    if not buggy:
        train = oversample(*train)
    model = mlp(20, 128, 64, 2)

    def balanced_accuracy(x, y):
        return sum(accuracy(model, x[y == label], y[y == label]) for label in (0, 1)) / 2

    def score():
        return -abs(balanced_accuracy(*valid) - balanced_accuracy(*fresh))

    optimizer = Adam(model.parameters(), 3e-3)
    return supervised("hand", model, optimizer, F.cross_entropy, loader(train), valid, 8, score)


@bug("data", "https://github.com/torchgeo/torchgeo/issues/4089")
def h_divided_by_255_twice(buggy: bool) -> Script:
    """Images that the transform has already scaled to at most 1 are divided by 255 again."""
    to_float = v2.ToDtype(torch.float32, scale=True)

    def prepare(images, labels):
        images = to_float((255 * images).byte())
        return images / 255 if buggy else images, labels

    train, valid = (prepare(*part) for part in digits())
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    model.append(mlp(256, 64, 10))
    optimizer = Adam(model.parameters(), 2e-3)
    return supervised("library", model, optimizer, nn.CrossEntropyLoss(), loader(train), valid, 7)


# The schedule


@bug("schedule", "https://github.com/ivadomed/ivadomed/pull/55")
def h_epoch_schedule_stepped_each_batch(buggy: bool) -> Script:
    """A schedule that is counted in epochs is stepped after every batch."""
    train, valid = digits()
    model = mlp(64, 64, 10)
    optimizer = SGD(model.parameters(), 0.05, momentum=0.9)
    scheduler = lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.3)
    script = supervised("ignite", model, optimizer, F.cross_entropy, loader(train), valid, 8)
    event = Events.ITERATION_COMPLETED if buggy else Events.EPOCH_COMPLETED
    script.trainer.on(event)(lambda: scheduler.step())
    return script


@bug("schedule", "https://github.com/ageron/handson-mlp/issues/28")
def h_one_cycle_stepped_each_epoch(buggy: bool) -> Script:
    """A one-cycle schedule over all batches is stepped once an epoch, and never warms up."""
    train, valid = digits()
    data = loader(train)
    model = mlp(64, 64, 64, 10, activation=nn.SiLU)
    optimizer = AdamW(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs=7, steps_per_epoch=len(data))
    script = supervised("hand", model, optimizer, F.cross_entropy, data, valid, 7)
    event = Events.EPOCH_COMPLETED if buggy else Events.ITERATION_COMPLETED
    script.trainer.on(event)(lambda: scheduler.step())
    return script


@bug("schedule", "https://github.com/md-mohaiminul/ViS4mer/issues/4")
def h_plateau_minimizes_accuracy(buggy: bool) -> Script:
    """A plateau scheduler in its default mode is given the accuracy, and cuts the rate while that
    is still rising."""
    train, valid = digits()
    model = mlp(64, 64, 10)
    optimizer = Adam(model.parameters(), 1e-3)
    mode = "min" if buggy else "max"
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.2, patience=1)
    script = supervised("library", model, optimizer, F.cross_entropy, loader(train, 64), valid, 15)
    Accuracy().attach(script.evaluator, "accuracy")

    @script.trainer.on(Events.EPOCH_COMPLETED)
    def step_scheduler():
        scheduler.step(script.evaluator.state.metrics["accuracy"])

    return script


@bug("schedule", "https://github.com/lhoyer/MIC/issues/60")
def h_schedule_returns_rate_not_factor(buggy: bool) -> Script:
    """The function of a `LambdaLR` returns a learning rate, which is then used as a factor."""
    x, y = (torch.tensor(a, dtype=torch.float32) for a in make_friedman1(1600, noise=0.5))
    train, valid = split((x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None])
    model = mlp(10, 64, 64, 1)
    rate = 0.02
    optimizer = SGD(model.parameters(), rate, momentum=0.9, nesterov=True)

    def factor(step):
        decay = (1 + 0.003 * step) ** -0.75
        return rate * decay if buggy else decay

    def score():
        return r_squared(infer(model, valid[0]), valid[1])

    script = supervised("library", model, optimizer, nn.MSELoss(), loader(train), valid, 8, score)
    tb.Schedule(lr_scheduler.LambdaLR(optimizer, factor)).attach(script.trainer)
    return script
