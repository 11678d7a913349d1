"""Each private name of Ignite or torch still does what the compat files take it to do."""

import ignite.metrics
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from ignite.metrics import ConfusionMatrix, MetricGroup
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from ignite_tb_ext._compat import graph_compat, ignite_compat, kernels_compat, torch_compat
from ignite_tb_ext.resume.serialization import move_to_own_device
from tests.processes import on_ranks, run_script
from tests.support import assert_identical, global_hooks


def idle_engine():
    return Engine(lambda engine, batch: None)


def test_handler_lists_are_live_and_fire_goes_through_them():
    engine, seen = idle_engine(), []
    for number in (1, 2):
        engine.add_event_handler(Events.STARTED, seen.append, number)
    ignite_compat.handler_lists(engine)[Events.STARTED].reverse()
    ignite_compat.fire_event(engine, Events.STARTED)
    assert seen == [2, 1]


@pytest.mark.parametrize("resumable", [True, False])
def test_is_running(resumable):
    engine = Engine(lambda engine, batch: ignite_compat.is_running(engine))
    engine.interrupt_resume_enabled = resumable
    assert not ignite_compat.is_running(engine)
    assert engine.run([0]).output
    assert not ignite_compat.is_running(engine)


def test_forget_run():
    engine = Engine(lambda engine, batch: 1 / batch)
    with pytest.raises(ZeroDivisionError):
        engine.run([0, 0])
    ignite_compat.forget_run(engine)
    assert engine.run([2, 2]).output == 0.5


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_on_failure_acts_and_lets_the_exception_through(error):
    def fail(engine, batch):
        raise error

    engine, seen = Engine(fail), []
    ignite_compat.on_failure(engine, seen.append)
    with pytest.raises(error):
        engine.run([0])
    assert set(seen) == {engine}


def test_an_engine_goes_on_from_the_iterator_and_count_that_it_is_given():
    seen, rest = [], iter([8, 9])
    engine = Engine(lambda engine, batch: seen.append(batch))

    @engine.on(Events.STARTED)
    def move():
        assert ignite_compat.data_iterator(engine) is None
        ignite_compat.set_data_iterator(engine, rest)
        ignite_compat.start_epoch_at(engine, 3)

    engine.run(range(5))
    assert seen == [8, 9]


def test_skip_batch_loads_nothing_of_a_map_style_dataset():
    loaded = []
    iterator = iter(DataLoader(range(6), 2, collate_fn=loaded.append))
    torch_compat.skip_batch(iterator)
    next(iterator)
    assert loaded == [[2, 3]]


def test_step_function():
    assert ignite_compat.step_function(Engine(divmod)) is divmod


def test_best_saved(tmp_path):
    engine = Engine(lambda engine, score: score)
    checkpoint = Checkpoint(
        {"model": nn.Tanh()}, str(tmp_path), score_function=lambda e: e.state.output, n_saved=3
    )
    assert ignite_compat.best_saved(checkpoint) is None
    engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
    engine.run([1, 7, 3])
    assert ignite_compat.best_saved(checkpoint) == (7, "model_7.pt")


def test_batches_already_done():
    engine, seen = idle_engine(), []
    engine.load_state_dict({"iteration": 7, "epoch_length": 5, "max_epochs": 3})
    engine.on(Events.EPOCH_STARTED)(lambda: seen.append(ignite_compat.batches_already_done(engine)))
    engine.on(Events.EPOCH_COMPLETED)(lambda: seen.append(engine.state.iteration))
    engine.run(range(5))
    assert seen == [2, 10, 0, 15]


@pytest.mark.slow
def test_unshared_loader():
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    first = iter(loader)
    next(first)
    assert len(list(torch_compat.unshared_loader(loader))) == 3
    assert next(first) == 1


def test_wrapped_module():
    layer = nn.Linear(1, 1)
    assert torch_compat.wrapped_module(torch.compile(layer, backend="eager")) is layer
    keys = torch.compile(layer, backend="eager").state_dict()
    assert torch_compat.COMPILED_PREFIX + "bias" in keys
    assert torch_compat.wrapped_module(checkpoint_wrapper(layer)) is layer
    assert torch_compat.wrapped_module(nn.Sequential(layer)) is None


def test_needs_train_call():
    class Particular(nn.Module):
        def train(self, mode=True):
            return self

    assert not torch_compat.needs_train_call(nn.Sequential(nn.Tanh()))
    assert torch_compat.needs_train_call(nn.Sequential(nn.Sequential(nn.Tanh().eval())))
    assert torch_compat.needs_train_call(nn.Sequential(Particular()))


def test_is_compiled():
    layer, in_place = nn.Tanh(), nn.Tanh()
    in_place.compile(backend="eager")
    modules = layer, torch.compile(layer, backend="eager"), in_place
    assert list(map(torch_compat.is_compiled, modules)) == [False, True, True]


def test_a_saved_result_cannot_be_read_after_the_backward_pass():
    output = torch.ones(1, requires_grad=True).tanh()
    assert graph_compat.saved_in(output.grad_fn, "result") == output
    output.backward()
    with pytest.raises(graph_compat.UnreadableError):
        graph_compat.saved_in(output.grad_fn, "result")


def test_layer_families():
    assert isinstance(nn.SyncBatchNorm(1), torch_compat.BatchNorm)
    assert isinstance(nn.InstanceNorm2d(1), torch_compat.NormWithStatistics)
    assert not isinstance(nn.InstanceNorm2d(1), torch_compat.BatchNorm)
    assert isinstance(nn.AlphaDropout(), torch_compat.Dropout)


def test_own_buffers_has_empty_slots():
    assert (
        torch_compat.own_buffers(nn.BatchNorm1d(1, track_running_stats=False))["running_var"]
        is None
    )


def test_a_metric_inside_others_moves_its_sums_to_its_own_device(device):
    inner = ConfusionMatrix(2, device=device)
    outer = MetricGroup({"doubled": 2 * inner})
    inner.load_state_dict(ConfusionMatrix(2).state_dict())
    move_to_own_device(outer)
    assert inner.confusion_matrix.device.type == device


def test_a_ranks_own_part_of_a_metric_is_as_ignite_saves_it():
    saved, loaded = ConfusionMatrix(2), ConfusionMatrix(2)
    saved.update((torch.eye(2), torch.tensor([0, 0])))
    state = ignite_compat.own_state_of(saved)
    torch.testing.assert_close(state, dict(saved.state_dict()))
    ignite_compat.load_own_state(loaded, state, rank=1)
    assert loaded.compute().tolist() == [[1, 1], [0, 0]]


def test_tensor_kernels(device):
    tensor, found = torch.ones(2, device=device), torch.zeros((), device=device)
    before = torch_compat.tensor_version(tensor)
    kernels_compat.copy_all([tensor], [3 * tensor.double()])
    kernels_compat.multiply_all([tensor], 2)
    kernels_compat.unscale_and_check([tensor], found + 0.25, found)
    assert (tensor.tolist(), found.item()) == ([1.5, 1.5], 0)
    assert torch_compat.tensor_version(tensor) > before
    kernels_compat.unscale_and_check([tensor / 0], found + 1, found)
    assert found.item() == 1


def test_assert_without_waiting():
    with pytest.raises(RuntimeError, match="the reason"):
        kernels_compat.assert_without_waiting(torch.tensor(False), "the reason")


def test_trace_graph():
    graph = torch_compat.trace_graph(nn.Tanh(), (torch.ones(1),))
    assert "aten::tanh" in [node.op for node in graph.node]


def test_without_a_loaders_private_names_a_batch_is_skipped_by_loading_it():
    iterator = iter(DataLoader(range(6), 2))
    iterator.__class__ = type("Renamed", (type(iterator),), {})
    torch_compat.skip_batch(iterator)
    assert next(iterator).tolist() == [2, 3]


@pytest.mark.slow
def test_importing_needs_no_private_name():
    """torchvision and Ignite are imported first, since they may use such names themselves."""
    result = run_script("""
        import ignite.handlers, ignite.metrics, torch, torchvision
        del torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.batchnorm._NormBase
        del torch.nn.modules.dropout._DropoutNd
        del torch.utils.data.dataloader._SingleProcessDataLoaderIter
        del torch._foreach_mul_, torch._assert_async, ignite.engine.Engine._fire_event
        import ignite_tb_ext
    """)
    assert result.returncode == 0, result.stderr


def test_on_failure_can_be_undone():
    engine = idle_engine()
    before = set(vars(engine))
    ignite_compat.on_failure(engine, print)
    ignite_compat.on_failure(engine, None)
    assert set(vars(engine)) == before


def test_enclosing_engines():
    inner = Engine(lambda engine, batch: list(ignite_compat.enclosing_engines()))
    outer = Engine(lambda engine, batch: inner.run([0]).output)
    assert outer.run([0]).output == [inner, outer]


def test_kernels_for_many_tensors(device):
    tensors = [
        torch.tensor([3.0, -4.0], device=device),
        torch.tensor([torch.nan, 1], device=device),
    ]
    assert_identical(kernels_compat.maxima_of_all(tensors), [t.max() for t in tensors])
    kernels_compat.subtract_all(tensors, [-tensor for tensor in tensors])
    norm = kernels_compat.norms_of_all([tensors[0].bfloat16()])[0]
    assert (norm.item(), norm.dtype) == (10, torch.float32)


def test_only_the_result_of_a_plain_operation_is_fresh():
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            return tensor + 0

    weight = torch.ones(2, requires_grad=True)
    assert torch_compat.is_fresh(weight.sum())
    others = [Own.apply(weight), (weight + 0)[0], torch.zeros(2).add_(weight), torch.zeros(())]
    assert not any(map(torch_compat.is_fresh, others))


def test_what_a_node_has_saved_is_read_without_running_the_users_code():
    x = torch.ones(2, 3, requires_grad=True)
    assert graph_compat.saved_in(x.mean(-1).grad_fn, "dim") == (-1,)
    assert repr(graph_compat.saved_in((x / 2.5).grad_fn, "other")) == "2.5"
    assert graph_compat.saved_in(x.sum().grad_fn, "other") is None
    assert graph_compat.output_shape(x.sum(0).grad_fn) == (3,)
    rerun = torch.utils.checkpoint.checkpoint(torch.exp, x, use_reentrant=False)
    with pytest.raises(graph_compat.UnreadableError):
        graph_compat.saved_in(rerun.grad_fn, "result")


def test_a_loaders_indices_can_be_read_replaced_and_wrapped():
    loader = DataLoader(range(4), 2)
    assert list(torch_compat.index_sampler(loader)) == [[0, 1], [2, 3]]
    torch_compat.set_index_sampler(loader, [[3], [1]])
    torch_compat.wrap_indices(iterator := iter(loader), lambda rows: ([0, *row] for row in rows))
    assert [batch.tolist() for batch in iterator] == [[0, 3], [0, 1]]


@pytest.mark.filterwarnings("error")
def test_an_optimizers_marks():
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(1))], 1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_compat.note_optimizer_step(optimizer)
    scheduler.step()
    weight.register_hook(abs)
    assert torch_compat.gradient_hooks(weight) == [abs]
    assert not torch_compat.has_accumulation_hook(weight)
    weight.register_post_accumulate_grad_hook(print)
    assert torch_compat.has_accumulation_hook(weight)


def test_a_modules_hooks():
    layer = nn.Linear(1, 1)
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    layer.register_full_backward_hook(sum)
    layer.bias.register_hook(abs)
    assert torch_compat.hooks_of(layer) == [min, max, sum, abs]


def test_the_loader_of_an_iterator():
    for loader in (DataLoader(range(4), 2, shuffle=True), DataLoader(range(4), None)):
        found = torch_compat.loader_of(iter(loader))
        assert (found.dataset, found.sampler) == (loader.dataset, loader.sampler)
    assert torch_compat.loader_of(iter([])) is None


def ddps_private_parts(rank, folder):
    model = nn.parallel.DistributedDataParallel(TwoWays(), find_unused_parameters=True)
    model.register_comm_hook(dist.group.WORLD, allreduce_hook)
    assert torch_compat.communication_states(model) == [dist.group.WORLD]
    with model.no_sync():
        model(0).backward()
    model.zero_grad()
    torch_compat.forget_used_parameters(model)
    model(1).backward()
    assert [weight.grad for weight in model.parameters()] == [None, 1]


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(()) for _ in range(2))

    def forward(self, way):
        return 1 * self.weights[way]


@pytest.mark.slow
def test_ddps_private_parts(tmp_path):
    assert on_ranks(ddps_private_parts, tmp_path) == [0, 0]


def test_a_loss_metrics_function():
    assert ignite_compat.function_of(ignite.metrics.Loss(max)) is max
    assert ignite_compat.function_of(ignite.metrics.Accuracy()) is None


def test_needs_prediction_and_target():
    metrics = (
        ignite.metrics.Accuracy(),
        ignite.metrics.Accuracy(lambda x: x),
        ignite.metrics.Average(),
    )
    assert list(map(ignite_compat.needs_prediction_and_target, metrics)) == [True, False, False]


def test_a_global_hook_is_forgotten_with_its_flag():
    hooks = torch.nn.modules.module
    torch_compat.forget_hook(hooks.register_module_forward_hook(print, with_kwargs=True))
    assert not any(global_hooks())


def test_a_function_mode_leaves_from_under_its_own_kind_only():
    class Other(torch.overrides.BaseTorchFunctionMode):
        pass

    lower, upper = (torch.overrides.BaseTorchFunctionMode().__enter__() for _ in range(2))
    with Other():
        assert not torch_compat.leave_mode(lower)
    assert torch_compat.leave_mode(lower)
    assert torch.overrides._get_current_function_mode_stack() == [upper]
    assert torch_compat.leave_mode(upper)


@pytest.mark.slow
def test_it_is_known_whether_anything_has_been_compiled():
    torch.compiler.reset()
    assert not torch_compat.has_compiled_code()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert torch_compat.has_compiled_code()
    torch.compiler.reset()


def joins(rank, folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    assert not torch_compat.allows_uneven_inputs(model)
    for enable in (False, True):
        with model.join(enable=enable):
            assert torch_compat.allows_uneven_inputs(model) == enable


@pytest.mark.slow
def test_it_is_known_whether_ddp_is_under_join(tmp_path):
    assert on_ranks(joins, tmp_path, count=1) == [0]
