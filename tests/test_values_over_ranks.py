"""Two ranks that differ: in their loss terms, their statistics, their metrics or their windows."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Engine
from ignite.metrics import Average, Loss, Metric
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ignite_tb_ext as tb
from tests.processes import on_ranks
from tests.support import batches, mlp, sgd


def terms_that_one_rank_lacks(rank, folder):
    def loss_fn(output, y):
        own = {f"task{rank}": 0 * output.mean() + 100 * rank}
        return {"plain": F.cross_entropy(output, y), **own}

    model, sink = DistributedDataParallel(mlp()), tb.MemorySink()
    trainer = tb.create_trainer(model, sgd(model), loss_fn)
    tb.LossLogger(sink, every=4).attach(trainer)
    trainer.run(batches())
    logged = [sink.scalars.get(f"train/loss_terms/task{task}") for task in (0, 1)]
    assert rank or logged == [[(4, 0)], [(4, 100)]]


def numbers_that_one_rank_lacks(rank, folder):
    model, sink, table = DistributedDataParallel(mlp()), tb.MemorySink(), tb.EpochTable()
    optimizer = sgd(model)

    def step(engine, batch):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()
        rare = {"rare": 7} if (rank, engine.state.iteration) == (1, 3) else {}
        return {"both": rank, f"class{rank}": 10 * rank, **rare}

    trainer = Engine(step)
    for handler in (tb.LossLogger(sink, every=4), table):
        handler.attach(trainer)
    trainer.run(batches())
    logged = [sink.scalars.get(f"train/{name}") for name in ("both", "class0", "class1", "rare")]
    assert rank or logged == [[(4, 0.5)], [(4, 0)], [(4, 10)], [(3, 7)]]
    assert table.history[0]["train_rare"] == pytest.approx(7)


def statistics_of_their_own(rank, folder):
    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(4), mlp()))
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model.module, {"loss": Loss(F.cross_entropy)})
    ((x, y),) = batches((12,))
    data = TensorDataset(x, y)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
    for handler in (tb.GradientAccumulation(3), tb.Validate(evaluator, loader)):
        handler.attach(trainer)
    trainer.run([(x + 3 * rank, y) for x, y in batches(seed=rank)])
    dist.broadcast_object_list(saved := [copy.deepcopy(model.module)])
    logits = saved[0].eval()(x).detach()
    wanted = {"loss": pytest.approx(F.cross_entropy(logits, y).item())}
    torch.testing.assert_close(tb.predict(model, loader), logits)
    assert tb.evaluate(evaluator, loader) == wanted
    assert tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)}).run(loader).metrics == wanted


def the_whole_set_on_each(rank, folder):
    evaluator = tb.create_evaluator(DistributedDataParallel(mlp()))
    (interpretation := tb.ClassificationInterpretation(list("abc"))).attach(evaluator)
    evaluator.run(batches())
    assert interpretation.confusion_matrix().sum() == 32
    evaluator.run(batches(seed=rank))
    assert interpretation.confusion_matrix().sum() == 64


def a_metric_on_one(rank, folder):
    class Gauge(Average):
        def compute(self):
            return self.num_examples

    for epochs in (1, 2):
        model = DistributedDataParallel(mlp())
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        if rank == 0:
            Gauge().attach(trainer, "gauge")
        tb.AutoResume(folder / "saved").attach(trainer)
        assert trainer.run(batches(), max_epochs=epochs).iteration == 4 * epochs


def a_window_of_the_first(rank, folder):
    model, accumulation = DistributedDataParallel(mlp()), tb.GradientAccumulation(4)
    trainer, saved = tb.create_trainer(model, sgd(model), F.cross_entropy), []
    accumulation.attach(trainer)
    trainer.on(tb.StepEvents.BATCH_ACCUMULATED(once=2))(
        lambda: saved.append(accumulation.state_dict())
    )
    trainer.run(batches(seed=rank))
    dist.broadcast_object_list(saved)  # as Ignite's `DiskSaver` leaves it
    (network,) = tb.Run(trainer).handlers(tb.Stepper)
    if rank:
        with pytest.raises(ValueError, match="only rank 0's gradients"):
            network.load_window(saved[0]["windows"]["model"])


def an_own_metric_on_the_first(rank, folder):
    class Count(Metric):
        reset = update = lambda *_: None

        @torch.no_grad()
        def compute(self):
            return 1

    model = DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(4), mlp()))
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model.module, {"count": Count() * 100})
    if rank == 0:
        tb.Validate(evaluator, batches()).attach(trainer)
    trainer.run(batches())
    data = TensorDataset(*batches()[0])
    whole = DataLoader(data, 4, sampler=DistributedSampler(data, num_replicas=1, rank=0))
    assert rank or evaluator.state.metrics == {"count": 100} == tb.evaluate(evaluator, whole)


def buckets_that_are_arranged_anew(rank, folder):
    def weights(**options):
        model = DistributedDataParallel(mlp(), **options)
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        tb.GradientAccumulation(4).attach(trainer)
        trainer.run(batches(seed=rank))
        return model.state_dict()

    torch.testing.assert_close(weights(static_graph=True, gradient_as_bucket_view=True), weights())


def each_in_turn(rank, folder):
    os.environ["LOCAL_RANK"] = str(rank)  # or Ignite warns
    warnings.simplefilter("error", UserWarning)
    terms_that_one_rank_lacks(rank, folder)
    numbers_that_one_rank_lacks(rank, folder)
    a_metric_on_one(rank, folder)
    statistics_of_their_own(rank, folder)
    the_whole_set_on_each(rank, folder)
    a_window_of_the_first(rank, folder)
    an_own_metric_on_the_first(rank, folder)
    buckets_that_are_arranged_anew(rank, folder)


@pytest.mark.slow
def test_ranks_that_differ_give_one_result_or_an_error(tmp_path):
    assert on_ranks(each_in_turn, tmp_path) == [0, 0]
