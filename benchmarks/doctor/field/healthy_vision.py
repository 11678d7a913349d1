"""Correct scripts that learn from images."""

from copy import deepcopy

import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, default_collate

import ignite_tb_ext as tb

from .healthy_parts import (
    accuracy,
    by_hand,
    conv,
    convnet,
    digits,
    hits,
    jitter,
    loss_evaluator,
    mlp,
    neighbour_accuracy,
    predict,
    pretrain,
    r_squared,
    split,
    update,
    with_ignite,
    with_tb,
)
from .script import Script, healthy


@healthy
def resnet_one_cycle() -> Script:
    """A narrow timm ResNet, its residual branches starting at zero, on a one-cycle schedule."""
    from timm.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, (1, 1, 1, 1), 10, in_chans=1, channels=(16, 16, 32, 32))
    x, y = digits()
    train, valid = split(F.interpolate(x, size=16, mode="bilinear"), y)
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    script = with_ignite(model, optimizer, nn.CrossEntropyLoss(), (train, valid), 5)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5 * len(train))
    script.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    return script


@healthy
def vit_warmup_cosine() -> Script:
    """torchvision's ViT, whose head starts at zero, with a warm-up from zero and cosine decay."""
    from torchvision.models import VisionTransformer
    from transformers import get_cosine_schedule_with_warmup

    model = VisionTransformer(8, 4, 2, 4, hidden_dim=32, mlp_dim=64, num_classes=10)
    x, y = digits()
    train, valid = split(2 * x.repeat(1, 3, 1, 1) - 1, y)
    optimizer = AdamW(model.parameters(), 5e-3, weight_decay=0.05)
    script = with_tb(model, optimizer, nn.CrossEntropyLoss(label_smoothing=0.1), (train, valid), 5)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 40, 5 * len(train))
    tb.Schedule(scheduler).attach(script.trainer)
    tb.GradientClipping(1.0).attach(script.trainer)
    return script


@healthy
def mixup_soft_labels() -> Script:
    """Batches are mixed as they are collated, so the training loss stays above the validation's."""
    from torchvision.transforms.v2 import MixUp

    mix = MixUp(alpha=1.0, num_classes=10)
    train, valid = split(*digits())
    mixed = DataLoader(train.dataset, 32, True, collate_fn=lambda s: mix(*default_collate(s)))
    model = convnet(10)
    return with_ignite(model, AdamW(model.parameters(), 3e-3), F.cross_entropy, (mixed, valid), 6)


@healthy
def evaluates_on_both_sets() -> Script:
    """One evaluator is run on the training set and then on the validation set after each epoch."""
    train, valid = split(*digits())
    model, loss_fn = nn.Sequential(convnet(10), nn.LogSoftmax(1)), nn.NLLLoss()
    optimizer = SGD(model.parameters(), 0.01, momentum=0.9)
    trainer = create_supervised_trainer(model, optimizer, loss_fn)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(loss_fn), "accuracy": Accuracy()})
    history = []

    @trainer.on(Events.EPOCH_COMPLETED)
    def evaluate():
        history.append([evaluator.run(data).metrics["accuracy"] for data in (train, valid)])

    return Script(trainer, train, 6, lambda: history[-1][1], model, optimizer, evaluator)


@healthy
def linear_probe() -> Script:
    """A linear layer learns on a frozen backbone, whose batch norm is kept in eval mode."""

    class Probe(nn.Module):
        def __init__(self, backbone):
            super().__init__()
            self.backbone, self.head = backbone.requires_grad_(False), nn.Linear(256, 10)

        def train(self, mode=True):
            super().train(mode)
            self.backbone.eval()
            return self

        def forward(self, x):
            return self.head(self.backbone(x))

    x, y = digits()
    model = Probe(pretrain(convnet(2), split(x, y % 2)[0], 2)[:-1])
    return with_tb(model, Adam(model.head.parameters(), 5e-3), F.cross_entropy, split(x, y), 6)


@healthy
def distillation() -> Script:
    """A student sees no labels, only a teacher's softened outputs through a KL divergence."""
    loaders = split(*digits())
    teacher = pretrain(convnet(10), loaders[0], 3)
    student = nn.Sequential(nn.Flatten(), mlp(64, 64, 10))

    def batch_loss(batch, temperature=4.0):
        target = F.softmax(predict(teacher, batch[0]) / temperature, 1)
        guess = F.log_softmax(student(batch[0]) / temperature, 1)
        return temperature**2 * F.kl_div(guess, target, reduction="batchmean")

    return by_hand(student, Adam(student.parameters(), 5e-3), batch_loss, loaders, 6)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = conv(1, 4), conv(4, 8), conv(8, 16)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * c, c, 2, 2) for c in (8, 4))
        self.merge = nn.ModuleList(conv(2 * c, c) for c in (8, 4))
        self.head = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        x = self.bottom(F.max_pool2d(middle, 2))
        for up, merge, skip in zip(self.up, self.merge, (middle, top), strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x).sigmoid()


@healthy
def unet_dice() -> Script:
    """A U-Net that ends in a sigmoid finds small discs in noise, with a soft Dice loss."""
    grid = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
    distance = torch.cdist(3 + 10 * torch.rand(350, 2), grid)
    masks = (distance < 2 + 2 * torch.rand(350, 1)).float().view(-1, 1, 16, 16)
    loaders = split(masks + 0.6 * torch.randn_like(masks), masks, batch_size=4)
    model = UNet()

    def dice_loss(p, mask):
        return 1 - (2 * (p * mask).sum() + 1) / (p.sum() + mask.sum() + 1)

    def score():
        x, mask = loaders[1].dataset.tensors
        return 1 - dice_loss(predict(model, x).round(), mask)

    return with_tb(model, Adam(model.parameters(), 1e-2), dice_loss, loaders, 3, score)


@healthy
def simclr() -> Script:
    """Two views of each image are told from the rest of the batch by the NT-Xent loss."""
    train, valid = split(*digits())
    loaders = train, DataLoader(valid.dataset, 32)  # the loss depends on the size of a batch
    model = nn.Sequential(convnet(64), nn.ReLU(), mlp(64, 64, 32))

    def batch_loss(batch):
        x, n = batch[0], len(batch[0])
        z = F.normalize(model(jitter(torch.cat([x, x]))))
        logits = (z @ z.T / 0.2).masked_fill(torch.eye(2 * n, dtype=torch.bool), -torch.inf)
        return F.cross_entropy(logits, torch.arange(2 * n).roll(n))

    def score():
        x = valid.dataset.tensors[0]
        first, second = (F.normalize(predict(model, jitter(x))) for _ in range(2))
        return hits(first @ second.T, torch.arange(len(x)))

    return by_hand(model, Adam(model.parameters(), 3e-3), batch_loss, loaders, 5, score)


@torch.no_grad()
def follow(average, model, rate):
    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
        slow.lerp_(fast, rate)


@healthy
def byol() -> Script:
    """The model holds a moving average of its encoder, which no gradient reaches, as its target."""

    def head():
        return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 32))

    class Byol(nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.predictor = nn.Sequential(convnet(32), head()), head()
            self.target = deepcopy(self.online).requires_grad_(False)

        def forward(self, x, _):
            views = jitter(torch.cat([x, x]))
            guess, target = self.predictor(self.online(views)), self.target(views)
            return 2 - 2 * F.cosine_similarity(guess, target.roll(len(x), 0)).mean()

    train, valid = split(*digits())
    model = Byol()
    optimizer = AdamW([*model.online.parameters(), *model.predictor.parameters()], 3e-3)
    trainer = tb.create_trainer(model, optimizer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, follow, model.target, model.online, 0.03)

    def score():
        x, y = valid.dataset.tensors
        moved = DataLoader(TensorDataset(jitter(x), y))
        return neighbour_accuracy(model.online[0], train, moved)

    return Script(trainer, train, 5, score)


@healthy
def mean_teacher() -> Script:
    """Most labels are hidden, a consistency term is ramped up, and the teacher is validated."""
    train, valid = split(*digits(flat=True))
    x, y = train.dataset.tensors
    student = mlp(64, 128, 10, dropout=0.2)
    teacher = deepcopy(student).requires_grad_(False).eval()
    optimizer = Adam(student.parameters(), 3e-3)

    def step(engine, batch):
        labelled = torch.randint(400, (16,))
        loss = F.cross_entropy(student(x[labelled]), y[labelled])
        guess = student(batch[0] + 0.2 * torch.randn_like(batch[0])).softmax(1)
        consistency = F.mse_loss(guess, teacher(batch[0]).softmax(1))
        loss = update(optimizer, loss + 20 * min(1, engine.state.iteration / 200) * consistency)
        follow(teacher, student, 0.05)
        return loss

    evaluator = tb.create_evaluator(teacher, {"loss": Loss(F.cross_entropy)})
    return Script(
        Engine(step),
        train,
        8,
        lambda: accuracy(teacher, valid),
        student,
        optimizer,
        evaluator,
        valid,
    )


@healthy
def clip_like() -> Script:
    """The model returns the similarities of a batch's images and captions, which often repeat."""

    class Clip(nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.text = convnet(32), nn.EmbeddingBag(12, 32)
            self.log_scale = nn.Parameter(torch.tensor(2.66))

        def forward(self, images, captions):
            images, captions = F.normalize(self.image(images)), F.normalize(self.text(captions))
            return self.log_scale.exp() * images @ captions.T

    def loss_fn(logits, _):
        pairs = torch.arange(len(logits))
        return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2

    x, y = digits()
    captions = torch.stack([10 + y % 2, y], 1)  # two words, such as "odd seven"
    train, valid = split(x, captions, y)
    model = Clip()

    def score():
        images, _, labels = valid.dataset.tensors
        prompts = torch.stack([10 + torch.arange(10) % 2, torch.arange(10)], 1)
        return hits(predict(model, images, prompts), labels)

    loaders = train, DataLoader(valid.dataset, 32)
    return with_tb(model, AdamW(model.parameters(), 3e-3), loss_fn, loaders, 5, score)


@healthy
def vae() -> Script:
    """A VAE returns two terms, each summed over a sample, and the KL term rises as it learns."""

    class Vae(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(64, 128, 16), mlp(8, 128, 64)

        def forward(self, x):
            mean, log_var = self.encoder(x).chunk(2, 1)
            z = mean + torch.randn_like(mean) * (log_var / 2).exp()
            error = F.binary_cross_entropy_with_logits(self.decoder(z), x, reduction="none")
            kl = (mean**2 + log_var.exp() - log_var - 1) / 2
            return {"reconstruction": error.sum(1).mean(), "kl": kl.sum(1).mean()}

    train, valid = split(digits(flat=True)[0].round())
    model = Vae()

    def score():
        (x,) = valid.dataset.tensors
        return r_squared(predict(model.decoder, predict(model.encoder, x)[:, :8]).sigmoid(), x)

    trainer = tb.create_trainer(model, Adam(model.parameters(), 3e-3))
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()}, pass_targets=True)
    return Script(trainer, train, 10, score, evaluator=evaluator, valid_data=valid)


@healthy
def diffusion() -> Script:
    """A DDPM predicts the noise at random time steps, so its targets look like pure noise."""

    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.time = nn.Embedding(100, 16)
            self.stem = nn.Conv2d(1, 16, 3, padding=1)
            self.block = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3, 1, 1))
            self.head = nn.Conv2d(16, 1, 3, padding=1)
            nn.init.normal_(self.time.weight, std=0.02)
            nn.init.zeros_(self.head.weight)

        def forward(self, x, t):
            x = self.stem(x)
            return self.head(x + self.block(x + self.time(t)[:, :, None, None]))

    loaders = split(2 * digits()[0] - 1)
    signal = (1 - torch.linspace(1e-3, 0.1, 100)).cumprod(0).view(-1, 1, 1, 1)
    model = Denoiser()

    def batch_loss(batch):
        (x,) = batch
        t, noise = torch.randint(100, (len(x),)), torch.randn_like(x)
        return F.mse_loss(model(signal[t].sqrt() * x + (1 - signal[t]).sqrt() * noise, t), noise)

    @torch.no_grad()
    def score():
        return 1 - batch_loss(loaders[1].dataset.tensors)

    return by_hand(model, AdamW(model.parameters(), 3e-3), batch_loss, loaders, 6, score)


@healthy
def gan() -> Script:
    """A GAN on digits, neither of whose losses falls while the samples get better."""
    real = 2 * digits(flat=True)[0] - 1
    generator = nn.Sequential(
        nn.Linear(16, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh()
    )
    critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
    optimizers = [Adam(net.parameters(), 2e-3, betas=(0.5, 0.999)) for net in (generator, critic)]
    trainer = tb.create_gan_trainer(generator, critic, *optimizers, latent_dim=16)

    def score():
        """Minus the energy distance between generated and real images."""
        fake = predict(generator, torch.randn(len(real), 16))
        within = torch.cdist(fake, fake).mean() + torch.cdist(real, real).mean()
        return within - 2 * torch.cdist(fake, real).mean()

    return Script(trainer, DataLoader(TensorDataset(real), 32, True, drop_last=True), 7, score)


@healthy
def ctc_digit_strings() -> Script:
    """A CRNN reads three digits with CTC, from time-first outputs that are mostly blanks."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(8, 48, 6, stride=2, padding=2)
            self.rnn, self.head = nn.LSTM(48, 32, bidirectional=True), nn.Linear(64, 11)

        def forward(self, x):
            return self.head(self.rnn(self.conv(x).relu().permute(2, 0, 1))[0]).log_softmax(2)

    x, y = digits()
    picks = torch.cat([torch.randint(1400, (1600, 3)), torch.randint(1400, len(x), (400, 3))])
    loaders = split(torch.cat(x[picks, 0].unbind(1), 2), y[picks] + 1, batch_size=20)
    model = Reader()

    def loss_fn(log_probs, labels):
        steps, n, _ = log_probs.shape
        return F.ctc_loss(log_probs, labels, [steps] * n, [3] * n)

    def score():
        images, labels = loaders[1].dataset.tensors
        paths = [path.unique_consecutive() for path in predict(model, images).argmax(2).T]
        right = [torch.equal(p[p > 0], label) for p, label in zip(paths, labels, strict=True)]
        return sum(right) / len(right)

    return with_ignite(model, Adam(model.parameters(), 1e-2), loss_fn, loaders, 3, score)


@healthy
def bf16_autocast() -> Script:
    """The forward pass runs under bf16 autocast, which needs no loss scale."""
    loaders = split(*digits(flat=True))
    model = mlp(64, 64, 64, 10)

    def batch_loss(batch):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(batch[0]), batch[1])

    return by_hand(model, AdamW(model.parameters(), 3e-3), batch_loss, loaders, 7)


@healthy
def accumulation_by_hand() -> Script:
    """The step function divides the loss by four, and updates on every fourth batch."""
    train, valid = split(*digits(), batch_size=12)
    model = convnet(10)
    optimizer = AdamW(model.parameters(), 3e-3)

    def batch_loss(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def step(engine, batch):
        model.train()
        loss = batch_loss(batch)
        (loss / 4).backward()
        if engine.state.iteration % 4 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    evaluator = loss_evaluator(model, batch_loss)
    return Script(
        Engine(step), train, 4, lambda: accuracy(model, valid), model, optimizer, evaluator, valid
    )
