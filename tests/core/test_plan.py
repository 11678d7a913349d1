"""The planned length of a run is the one that it then has."""

import pytest
import torch.nn.functional as F
from ignite.engine import Events

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd

SET_UPS = {
    "plain": lambda: [],
    "updates": lambda: [tb.MaxUpdates(10)],
    "accumulated": lambda: [tb.MaxUpdates(8), tb.GradientAccumulation(3)],
    "ends on a short window": lambda: [tb.MaxUpdates(6), tb.GradientAccumulation(3)],
    "dropped": lambda: [tb.MaxUpdates(5), tb.GradientAccumulation(3, drop_last=True)],
}


@pytest.mark.parametrize("length", [{}, {"max_epochs": 2}, {"max_epochs": 9}, {"max_iters": 12}])
@pytest.mark.parametrize("name", SET_UPS)
def test_every_iteration_sees_the_final_length(name, length):
    trainer, seen = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy), set()
    for handler in SET_UPS[name]():
        handler.attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED)(lambda: seen.add(tb.Run(trainer).plan.iterations))
    state = trainer.run(batches([4] * 7), **length)
    assert seen == {state.iteration}
