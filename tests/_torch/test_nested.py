from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

import ignite_tb_ext as tb
from ignite_tb_ext._torch.nested import leaves, map_leaves, map_tensors, tensors_in
from tests.support import mlp, sgd

Pair = namedtuple("Pair", "first second")
TREES = st.recursive(
    st.integers(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.text(max_size=2), inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=3).map(OrderedDict),
    ),
)


@dataclass(frozen=True, slots=True)
class Inputs:
    features: torch.Tensor
    names: list = field(default_factory=list)


@given(TREES)
def test_it_walks_as_torchs_own_trees_do(tree):
    assert [leaf for _, leaf in leaves(tree)] == _pytree.tree_leaves(tree)
    assert repr(map_leaves(tree, lambda leaf, _: -leaf)) == repr(
        _pytree.tree_map(int.__neg__, tree)
    )


def test_a_dataclass_is_a_container_and_is_not_changed_in_place():
    given = Inputs(torch.ones(2), ["a"])
    doubled = map_tensors({"x": given}, lambda tensor: 2 * tensor)["x"]
    assert (doubled.features.tolist(), doubled.names) == ([2, 2], ["a"])
    assert [tensor.tolist() for tensor in tensors_in(given)] == [[1, 1]]


def test_a_container_that_holds_itself_ends_the_walk():
    looped = Inputs(torch.ones(2))
    looped.names.append(looped)
    assert len(list(tensors_in(looped))) == 1
    assert map_tensors(looped, torch.neg).features.tolist() == [-1, -1]


def test_a_batch_of_dataclasses_is_moved_and_described(sink):
    model, seen = mlp(), []

    def model_fn(model, inputs):
        seen.append(inputs.features.device.type)
        return model(inputs.features)

    batch = Inputs(torch.randn(8, 4)), torch.arange(8) % 3
    tb.create_evaluator(mlp().to("meta"), device="meta", model_fn=model_fn).run([batch])
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy, model_fn=model_fn)
    tb.RunConfig(sink).attach(trainer)
    trainer.run([batch])
    assert seen == ["meta", "cpu"]
    assert sink.configs["config"][0][1]["input_shapes"] == [[8, 4]]
