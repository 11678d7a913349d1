"""A neural temporal point process that needs autograd even to evaluate."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class HazardNetwork(nn.Module):
    """A GRU reads the past, and gives each type's cumulative hazard as a function of the wait.

    The rates are its derivative, so the likelihood is exact, with no integral to estimate.
    """

    def __init__(self, types, width=32, terms=4):
        super().__init__()
        self.types = types
        self.embedding = nn.Embedding(types + 1, 8, padding_idx=types)
        self.history = nn.GRU(8 + 2, width, batch_first=True)
        self.head = nn.Linear(width, types * (1 + terms))
        self.log_speeds = nn.Parameter(torch.linspace(-2, 2, terms))

    def loglike_loss(self, batch):
        """The negative log-likelihood, summed over the events after the first, and their count."""
        shapes, gaps, types, mask = self._next_events(batch)
        hazards, rates = self._hazards_and_rates(shapes, gaps)
        chosen = rates.gather(-1, (types * mask).unsqueeze(-1)).squeeze(-1)
        return ((hazards.sum(-1) - chosen.log()) * mask).sum(), mask.sum()

    def predict_next(self, batch):
        """After each event, the median wait for the next, and each type's rate by then."""
        shapes, gaps, _, _ = self._next_events(batch)
        median = self._wait_until(shapes, torch.full_like(gaps, math.log(2)))
        return median, self._hazards_and_rates(shapes, median)[1].detach()

    def forecast(self, batch, steps, paths=100):
        """Draw futures of an unpadded batch: times since its last event, and types.

        Each has the shape `(sequences, paths, steps)`.
        """
        shapes, hidden = self._read(batch["time_delta_seqs"], batch["type_seqs"])
        shapes = shapes[:, -1:].repeat_interleave(paths, 0)
        hidden = hidden.repeat_interleave(paths, 1)
        drawn = []
        for _ in range(steps):
            gaps = self._wait_until(shapes, shapes.new_empty(len(shapes), 1).exponential_())
            types = self._hazards_and_rates(shapes, gaps)[1][:, 0].multinomial(1)
            shapes, hidden = self._read(gaps, types, hidden)
            drawn.append((gaps, types))
        gaps, types = (torch.cat(x, 1).view(-1, paths, steps) for x in zip(*drawn, strict=True))
        return gaps.cumsum(-1), types

    def _next_events(self, batch):
        gaps, types, mask = batch["time_delta_seqs"], batch["type_seqs"], batch["seq_non_pad_mask"]
        shapes, _ = self._read(gaps[:, :-1], types[:, :-1])
        return shapes, gaps[:, 1:], types[:, 1:], mask[:, 1:]

    def _read(self, gaps, types, hidden=None):
        """After each event and for each type, the positive numbers that shape its hazard."""
        timing = torch.stack([gaps.log1p(), (-gaps).exp()], -1)
        states, hidden = self.history(torch.cat([self.embedding(types), timing], -1), hidden)
        return F.softplus(self.head(states) - 2).unflatten(-1, (self.types, -1)), hidden

    def _hazards(self, shapes, waits):
        """Zero at no wait, rising, and without bound, whatever the weights."""
        bursts = shapes[..., 1:] * torch.tanh(waits.unsqueeze(-1) * self.log_speeds.exp())
        return shapes[..., 0] * waits + bursts.sum(-1)

    def _hazards_and_rates(self, shapes, waits):
        # A copy of the wait for each type, so that one backward pass gives every type's rate.
        waits = waits.unsqueeze(-1).repeat(1, 1, self.types).requires_grad_()
        hazards = self._hazards(shapes, waits)
        (rates,) = torch.autograd.grad(hazards.sum(), waits, create_graph=self.training)
        return hazards, rates

    @torch.no_grad()
    def _wait_until(self, shapes, hazard):
        """When the hazards add up to `hazard`, by bisection on the logarithm of the wait."""
        log_wait = torch.zeros_like(hazard)
        for halving in range(16):
            reached = self._hazards(shapes, log_wait.exp().unsqueeze(-1)).sum(-1)
            log_wait += torch.sign(hazard - reached) * 8 / 2**halving
        return log_wait.exp()
