"""Master weights beside whatever else holds or changes the parameters."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.handlers import EMAHandler
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.processes import on_ranks
from tests.support import assert_identical, batches, mlp, relative_error, sgd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_masters(model, optimizer=None):
    trainer = tb.create_trainer(model, optimizer or sgd(model), F.cross_entropy)
    tb.MixedPrecision(torch.bfloat16, master_weights=True).attach(trainer)
    return trainer


@pytest.mark.parametrize("made_first", [False, True])
def test_ignites_ema_handler_averages_in_fp32(made_first):
    def average(masters):
        model = mlp()
        ema = EMAHandler(model, 0.01) if made_first else None
        trainer = (
            with_masters(model)
            if masters
            else tb.create_trainer(model, sgd(model), F.cross_entropy)
        )
        (ema := ema or EMAHandler(model, 0.01)).attach(trainer)
        start = {name: weight.clone() for name, weight in ema.ema_model.state_dict().items()}
        trainer.run(batches(), max_epochs=5)
        return {name: weight - start[name] for name, weight in ema.ema_model.state_dict().items()}

    assert relative_error(average(True), average(False)) < 0.05


@pytest.mark.parametrize("event", [Events.ITERATION_STARTED, Events.ITERATION_COMPLETED])
def test_clipping_weights_works_in_place_and_through_data(event):
    def clipped(handle):
        trainer = with_masters(model := mlp())
        trainer.on(event)(torch.no_grad()(lambda: handle(model[0].weight).clamp_(-0.01, 0.01)))
        return trainer.run(batches()).step.parameters["0.weight"].abs().max()

    assert clipped(lambda weight: weight) < 0.1
    assert clipped(lambda weight: weight.data) == clipped(lambda weight: weight)


def test_an_edit_of_a_master_through_data_is_kept():
    trainer = with_masters(mlp())

    @trainer.on(Events.ITERATION_COMPLETED(once=3))
    def push():
        trainer.state.step.parameters["0.weight"].data.add_(5)

    assert trainer.run(batches()).step.parameters["0.weight"].min() > 3


def test_an_optimizers_own_method_reaches_the_model():
    class Shifting(torch.optim.SGD):
        def eval(self):
            for weight in self.param_groups[0]["params"]:
                weight.data.mul_(0.5)

    model = mlp()
    trainer = tb.create_trainer(model, optimizer := Shifting(model.parameters()), F.cross_entropy)
    (precision := tb.MixedPrecision(torch.bfloat16, master_weights=True)).attach(trainer)
    trainer.run(batches())
    before = model[0].weight.clone()
    optimizer.eval()
    assert model[0].weight.equal(before / 2)
    precision.detach(trainer)
    assert "eval" not in vars(optimizer)


def test_a_hook_that_steps_in_the_backward_pass_is_warned_of():
    trainer = with_masters(model := mlp())
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: None)
    with pytest.warns(UserWarning, match="post-accumulate-grad hook"):
        trainer.run(batches())


def on_two_ranks(rank, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(mlp())
    with pytest.raises(ValueError, match=r"ZeroRedundancyOptimizer.*Leave master_weights out"):
        with_masters(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    assert_identical(model.module, mlp())
    with pytest.raises(ValueError, match="static_graph"):
        with_masters(DistributedDataParallel(mlp(), static_graph=True))
    trainer = with_masters(model)
    model.register_comm_hook(None, fp16_compress_hook)
    with pytest.warns(UserWarning, match="communication hook"):
        trainer.run(batches(seed=rank))


@pytest.mark.slow
def test_what_ddp_holds_is_refused_or_warned_of(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]
