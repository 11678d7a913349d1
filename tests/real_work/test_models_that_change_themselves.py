"""Models whose forward pass rewrites their weights or layers, and notes that in a flag."""

import pytest
import torch
from ignite.engine import Events
from torch import nn

import ignite_tb_ext as tb
from tests.support import assert_identical, sgd

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:A resumed run")
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}


def text(length):
    tokens = 4 + torch.arange(2 * length).view(2, length) % 50
    return {"input_ids": tokens, "labels": tokens}


def rwkv():
    """Halves some weights in eval mode, and doubles them again in train mode."""
    return transformers.RwkvForCausalLM(transformers.RwkvConfig(rescale_every=1, **SIZES))


def big_bird():
    """Replaces its attention layers for good when a batch is short."""
    options = {"num_attention_heads": 2, "block_size": 2, "num_random_blocks": 1, "sep_token_id": 3}
    return transformers.BigBirdForMaskedLM(transformers.BigBirdConfig(**options, **SIZES))


def trained(build, look, epochs=2):
    torch.manual_seed(0)
    trainer = tb.create_trainer(model := build(), sgd(model))
    look(model, trainer)
    trainer.run([text(32)] * 2, epochs)
    model.train()(**text(32))
    return model.state_dict()


def validated(model, trainer, with_average=False):
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()})
    tb.Validate(evaluator, [text(8)]).attach(trainer)
    if with_average:
        tb.EMA(evaluator=evaluator).attach(trainer)


@pytest.mark.parametrize("build", [rwkv, big_bird])
@pytest.mark.parametrize("look", [tb.predict, tb.summary])
def test_training_goes_on_as_without_a_look(build, look):
    ours = trained(build, lambda model, trainer: look(model, text(8)))
    assert_identical(ours, trained(build, lambda model, trainer: None))


@pytest.mark.parametrize("build", [rwkv, big_bird])
@pytest.mark.parametrize("with_average", [False, True])
def test_training_goes_on_as_without_a_validation(build, with_average):
    ours = trained(build, lambda model, trainer: validated(model, trainer, with_average))
    assert_identical(ours, trained(build, lambda model, trainer: None))


def test_replaced_layers_are_resumed_with_the_text_that_names_them(tmp_path):
    def shortened(model, trainer):
        trainer.on(Events.EPOCH_COMPLETED(once=1))(lambda: model(**text(8)))

    def resumable(model, trainer):
        shortened(model, trainer)
        tb.AutoResume(tmp_path).attach(trainer)

    trained(big_bird, resumable, epochs=1)
    assert_identical(trained(big_bird, resumable), trained(big_bird, shortened))


def test_a_layer_that_summary_has_built_is_the_one_that_trains():
    class Late(nn.Module):
        is_built = False

        def forward(self, x):
            if not self.is_built:
                self.head, self.is_built = nn.Linear(x.shape[1], 3), True
            return self.head(x)

    tb.summary(model := Late(), torch.ones(2, 4))
    head = model.head
    model(torch.ones(2, 4))
    assert model.head is head


def test_an_average_that_is_taken_early_gives_all_hidden_states():
    config = transformers.BertConfig(num_attention_heads=2, **SIZES)
    trainer = tb.create_trainer(model := transformers.BertForMaskedLM(config), sgd(model))
    (ema := tb.EMA()).attach(trainer)
    teacher, batch = ema.model, text(8) | {"output_hidden_states": True}
    head = teacher.cls
    trainer.run([batch])
    assert teacher.cls is head
    assert len(teacher(**batch).hidden_states) == 3
