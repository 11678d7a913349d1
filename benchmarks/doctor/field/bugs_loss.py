"""Mistakes in the loss."""

import torch
import torch.nn.functional as F
from ignite.engine import create_supervised_trainer
from torch import nn

import ignite_tb_ext as tb

from .parts import (
    adam,
    by_hand,
    cnn,
    diabetes,
    digits,
    explained,
    mlp,
    predict,
    r2,
    script,
    sgd,
)
from .script import Script, bug


@bug("loss", "https://github.com/bowang-lab/Transformer-GCN-QA/pull/32")
def softmax_before_cross_entropy(buggy: bool) -> Script:
    """The model ends in a softmax, and the loss takes a second one."""
    model = mlp()
    if buggy:
        model.append(nn.Softmax(1))
    return script(tb.create_trainer, model, sgd(model), *digits(), nn.CrossEntropyLoss())


@bug("loss", "https://github.com/yudi-mars/daisyRec/pull/15")
def sigmoid_before_logit_loss(buggy: bool) -> Script:
    """The model gives probabilities to a binary loss that expects logits."""
    train, valid = ((x, (y >= 7).float()[:, None]) for x, y in digits())
    model = mlp(outputs=1)
    if buggy:
        model.append(nn.Sigmoid())

    def score():
        x, y = valid
        return ((predict(model, x) > (0.5 if buggy else 0)) == y).float().mean()

    loss_fn = nn.BCEWithLogitsLoss()
    return script(create_supervised_trainer, model, sgd(model), train, valid, loss_fn, score=score)


@bug("loss", "https://github.com/yanx27/Pointnet_Pointnet2_pytorch/issues/30")
def nll_on_logits(buggy: bool) -> Script:
    """`nll_loss` gets raw scores, so it falls without limit as they all grow."""
    model = cnn()
    if not buggy:
        model.append(nn.LogSoftmax(1))
    return script(by_hand, model, adam(model), *digits(1, 8, 8), F.nll_loss)


@bug("loss", "https://github.com/pytorch/pytorch/issues/16045")
def column_against_vector(buggy: bool) -> Script:
    """Predictions of shape (N, 1) meet targets of shape (N,), so each is compared with all."""
    train, valid = diabetes()
    model = mlp(10, 1, width=16)

    def loss_fn(prediction, y):
        return F.mse_loss(prediction if buggy else prediction.squeeze(1), y)

    def score():
        return r2(model, *valid)

    optimizer = adam(model)
    return script(
        tb.create_trainer, model, optimizer, train, valid, loss_fn, epochs=20, score=score
    )


@bug("loss", "https://github.com/fxia22/pointnet.pytorch/issues/27")
def log_softmax_over_batch(buggy: bool) -> Script:
    """Scores are normalized over the samples of a batch and not over the classes."""
    train, (x, y) = digits()
    model = mlp().append(nn.LogSoftmax(0 if buggy else 1))

    def one_at_a_time():
        return (torch.cat([predict(model, row) for row in x.split(1)]).argmax(1) == y).sum() / len(
            y
        )

    trainer = create_supervised_trainer
    return script(trainer, model, adam(model), train, (x, y), nn.NLLLoss(), score=one_at_a_time)


@bug("loss", "https://github.com/somuchtome/SimAC/issues/3")
def loss_term_as_number(buggy: bool) -> Script:
    """The second of two terms is added through `.item()`: it counts in the total but teaches
    nothing. The score is that of its task, to tell how much ink an image has."""
    train, valid = ((x, torch.stack([y, (x.sum(1) - 20) / 2], 1)) for x, y in digits())
    model = mlp(outputs=11)

    def loss_fn(output, y):
        ink = F.mse_loss(output[:, 10], y[:, 1])
        return F.cross_entropy(output[:, :10], y[:, 0].long()) + (ink.item() if buggy else ink)

    def score():
        return explained(predict(model, valid[0])[:, 10], valid[1][:, 1])

    return script(by_hand, model, adam(model), train, valid, loss_fn, score=score)


@bug("loss", "https://github.com/microsoft/ProDA/issues/20")
def kl_div_on_probabilities(buggy: bool) -> Script:
    """In distillation, `kl_div` gets the student's probabilities and not their logarithms."""
    (x, y), valid = digits()
    centres = torch.stack([x[y == digit].mean(0) for digit in range(10)])
    train, soft = ((x, (-2 * torch.cdist(x, centres) ** 2).softmax(1)) for x in (x, valid[0]))
    model = mlp()

    def loss_fn(logits, teacher):
        student = logits.softmax(1) if buggy else logits.log_softmax(1)
        return F.kl_div(student, teacher, reduction="batchmean")

    def score():
        return (predict(model, valid[0]).argmax(1) == valid[1]).float().mean()

    return script(tb.create_trainer, model, sgd(model), train, soft, loss_fn, score=score)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(64, 16), mlp(8, 64)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        noise = torch.randn_like(mean) * (log_variance / 2).exp() if self.training else 0
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1, keepdim=True) / 2
        return torch.cat([self.decoder(mean + noise), divergence], 1)


@bug("loss", "https://github.com/orybkin/sigma-vae-pytorch/pull/12")
def vae_averages_over_pixels(buggy: bool) -> Script:
    """A VAE averages its error over pixels but sums its KL term, which then empties the code."""
    train, valid = ((4 * x, 4 * x) for x, _ in digits())
    model = VAE()

    def loss_fn(output, x):
        errors = (output[:, :64] - x) ** 2 / 2
        return ((errors.mean(1) if buggy else errors.sum(1)) + output[:, 64]).mean()

    def score():
        return explained(predict(model, valid[0])[:, :64], valid[1])

    return script(by_hand, model, adam(model), train, valid, loss_fn, score=score)


@bug("loss", "https://github.com/lucidrains/parti-pytorch/issues/8")
def real_class_ignored(buggy: bool) -> Script:
    """`ignore_index` is 0, as for padding, though 0 is a real class here."""
    model = cnn()
    loss_fn = nn.CrossEntropyLoss(ignore_index=0 if buggy else -100)
    return script(create_supervised_trainer, model, adam(model), *digits(1, 8, 8), loss_fn)


@bug("loss", "https://github.com/Kim-Minseon/RoCL/issues/3")
def similarity_minimized(buggy: bool) -> Script:
    """A cosine similarity serves as the loss without a minus, which pushes the pairs apart."""
    anchors = torch.randn(10, 16)
    train, valid = ((x, anchors[y]) for x, y in digits())
    model = mlp(outputs=16)

    def loss_fn(embedding, anchor):
        similarity = F.cosine_similarity(embedding, anchor).mean()
        return similarity if buggy else -similarity

    def score():
        return F.cosine_similarity(predict(model, valid[0]), valid[1]).mean()

    return script(tb.create_trainer, model, adam(model), train, valid, loss_fn, score=score)
