"""A Hawkes process with three types of event: its simulation, and its exact likelihood.

Each event raises the rates for a while. The rate of type k at time t is
BASE[k] + Σ EXCITATION[type of i, k] · DECAY · exp(−DECAY · (t − time of i)) over earlier events i.
"""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

BASE = np.array([0.2, 0.1, 0.05])
# How many events of the column's type one event of the row's type sets off, on average.
EXCITATION = np.array([[0.1, 0.6, 0.0], [0.0, 0.1, 0.6], [0.3, 0.0, 0.4]])
DECAY = 2.0
TYPES = len(BASE)


def sequences(count, seed):
    """Pairs `(gaps, types)` of 20 to 40 events. A gap is the time since the event before."""
    random = np.random.default_rng(seed)
    return [simulate(random.integers(20, 41), random) for _ in range(count)]


def simulate(events, random):
    """By thinning: between events the rates only fall, so the present total is a bound."""
    gaps, types, excess, gap = [], [], np.zeros(TYPES), 0.0
    while len(gaps) < events:
        bound = (BASE + excess).sum()
        wait = random.exponential(1 / bound)
        gap, excess = gap + wait, excess * np.exp(-DECAY * wait)
        kind = np.searchsorted(np.cumsum(BASE + excess), random.uniform(0, bound))
        if kind < TYPES:
            gaps.append(gap)
            types.append(kind)
            gap, excess = 0.0, excess + DECAY * EXCITATION[kind]
    return np.array(gaps), np.array(types)


def log_likelihood(data):
    """Per event, of all events after each sequence's first. No model can expect to beat it."""
    total, count = 0.0, 0
    for gaps, types in data:
        excess = DECAY * EXCITATION[types[0]]
        for gap, kind in zip(gaps[1:], types[1:], strict=True):
            left = np.exp(-DECAY * gap)
            total += np.log(BASE[kind] + excess[kind] * left)
            total -= BASE.sum() * gap + excess.sum() * (1 - left) / DECAY
            excess = excess * left + DECAY * EXCITATION[kind]
        count += len(gaps) - 1
    return total / count


def pad(data):
    """A batch, under the names that EasyTPP's models use. Padding has the type `TYPES`."""
    gaps = pad_sequence([torch.tensor(gaps).float() for gaps, _ in data], batch_first=True)
    types = [torch.tensor(types) for _, types in data]
    types = pad_sequence(types, batch_first=True, padding_value=TYPES)
    return {
        "time_seqs": gaps.cumsum(1),
        "time_delta_seqs": gaps,
        "type_seqs": types,
        "seq_non_pad_mask": types != TYPES,
    }
