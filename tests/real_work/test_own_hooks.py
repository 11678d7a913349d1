"""Models that register hooks on their own layers in their first forward pass."""

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn

import ignite_tb_ext as tb
from tests.support import sgd

TOKENS = torch.arange(20).view(4, 5)


class HiddenStates(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes))
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        states = self.bert(tokens, output_hidden_states=True).hidden_states
        return self.head(torch.stack(states).mean((0, 2)))


class Doubled(nn.Embedding):
    def __init__(self):
        super().__init__(20, 3)
        self.handles = []

    def forward(self, tokens):
        if not self.handles:
            self.handles.append(self.register_forward_hook(lambda module, x, output: 2 * output))
        return super().forward(tokens).mean(1)


def in_a_block(model):
    with tb.preserve_state(model):
        model(TOKENS)


def in_an_experiment(model):
    def loss_fn(prediction, target):
        return F.cross_entropy(prediction, target) + prediction.square().mean()

    trainer = tb.create_trainer(model, sgd(model, lr=0), loss_fn)
    tb.GradientAccumulation(2).attach(trainer)
    trainer.run([(TOKENS, TOKENS[:, 0] % 3)] * 2)


@pytest.mark.parametrize("kind", [HiddenStates, Doubled])
@pytest.mark.parametrize(
    "look",
    [
        lambda model: tb.summary(model, TOKENS),
        lambda model: tb.predict(model, TOKENS),
        in_a_block,
        in_an_experiment,
    ],
)
def test_a_first_call_without_side_effects_leaves_no_hook_twice(kind, look):
    looked_at, plain = kind(), kind()
    plain.load_state_dict(looked_at.state_dict())
    look(looked_at)
    for _ in range(2):
        outputs = looked_at.eval()(TOKENS), plain.eval()(TOKENS)
    assert torch.equal(*outputs)


def test_a_hook_that_the_script_registers_in_such_a_block_stays():
    model, calls = Doubled(), []
    with tb.preserve_state(model):
        model.register_forward_hook(lambda *arguments: calls.append(1))
    model(TOKENS)
    assert calls == [1]


@pytest.mark.parametrize("tool", ["CAM", "GradCAM"])
def test_a_tool_of_the_models_package_keeps_the_hooks_that_it_made_in_a_validation(tool):
    monai = pytest.importorskip("monai")

    def network():
        return monai.networks.nets.DenseNet(2, 1, 2, 4, 4, block_config=(1, 1)).eval()

    def mapper(model):
        options = {"fc_layers": "class_layers.out"} if tool == "CAM" else {}
        return getattr(monai.visualize, tool)(model, "class_layers.relu", **options)

    model, x = network(), torch.randn(4, 1, 32, 32)
    with tb.preserve_state(model, evaluation=True):
        maps = mapper(model)
    model(x).sum().backward()
    (fresh := network()).load_state_dict(model.state_dict())
    assert torch.equal(maps(x=x[:1]), mapper(fresh)(x=x[:1]))


def test_a_teacher_that_hooks_itself_is_not_copied_again():
    model, seen = HiddenStates(), []
    trainer = tb.create_trainer(
        model, sgd(model), F.cross_entropy, model_fn=lambda m, x: m.head(m.bert(x)[1])
    )
    (ema := tb.EMA()).attach(trainer)

    @trainer.on(Events.ITERATION_COMPLETED)
    def teach():
        ema.model(TOKENS)
        seen.append(ema.model.head)

    trainer.run([(TOKENS, TOKENS[:, 0] % 3)] * 3)
    assert len(set(seen)) == 1
