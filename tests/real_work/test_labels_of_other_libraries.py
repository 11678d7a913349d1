"""MONAI's label maps, batches and critics, and the labels of a causal language model."""

import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext import views
from tests.support import sgd

monai = pytest.importorskip("monai")
transformers = pytest.importorskip("transformers")


def mixed(labels, loss_fn, **options):
    model = nn.Conv2d(1, 3, 1)
    trainer = tb.create_trainer(model, sgd(model), loss_fn)
    tb.Mixup(blend_targets=True, **options).attach(trainer)
    return trainer.run([(torch.randn(8, 1, 4, 4), labels)]).step.target


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_mixup_makes_no_class_between_two_others(dtype):
    labels = 2 * torch.randint(2, (8, 1, 4, 4)).to(dtype)
    target = mixed(labels, monai.losses.DiceCELoss(softmax=True), num_classes=3)
    assert not target[:, 1].any()
    assert torch.equal(target.argmax(1, keepdim=True), labels.long())


def test_mixup_refuses_to_blend_the_indices_that_a_loss_takes():
    with pytest.raises(ValueError, match="to_onehot_y"):
        mixed(torch.ones(8, 1, 4, 4), monai.losses.DiceCELoss(to_onehot_y=True))


def interpreted(model, batch, classes, **options):
    evaluator = tb.create_evaluator(model)
    (interpretation := tb.ClassificationInterpretation(classes, **options)).attach(evaluator)
    evaluator.run([batch])
    return interpretation


@pytest.mark.parametrize(
    ("kind", "shift"), [("AutoModelForCausalLM", 1), ("AutoModelForMaskedLM", 0)]
)
def test_an_interpretation_pairs_tokens_as_the_models_loss_does(kind, shift):
    sizes = {"vocab_size": 5, "hidden_size": 12, "num_hidden_layers": 1, "initializer_range": 1.0}
    config = transformers.BertConfig(is_decoder=bool(shift), **sizes)
    model, tokens = getattr(transformers, kind).from_config(config).eval(), torch.randint(5, (4, 9))
    found = interpreted(model, {"input_ids": tokens, "labels": tokens}, list("abcde"))
    predicted = model(tokens).logits.argmax(2)[:, : 9 - shift]
    cells = (5 * tokens[:, shift:] + predicted).flatten().bincount(minlength=25)
    assert torch.equal(found.confusion_matrix(), cells.view(5, 5))


def test_one_logit_for_each_pixel_needs_no_channel():
    logits, target = torch.randn(4, 8, 8), torch.randint(2, (4, 8, 8))
    found = interpreted(nn.Identity(), (logits, target.float()), ["ground", "figure"])
    cells = (2 * target + (logits > 0)).flatten().bincount()
    assert torch.equal(found.confusion_matrix(), cells.view(2, 2))


def test_regions_that_overlap_are_not_taken_for_one_class():
    regions = monai.transforms.ConvertToMultiChannelBasedOnBratsClasses()
    target = torch.as_tensor(regions(torch.tensor([0, 1, 2, 4]).view(2, 2, 1)))[..., 0].float()
    with pytest.raises(ValueError, match="planes overlap"):
        views.Mask(["TC", "WT", "ET"]).show(target)
    with pytest.raises(ValueError, match="several classes at once"):
        interpreted(nn.Identity(), (torch.randn(1, 3, 2, 2), target[None]), ["TC", "WT", "ET"])


def test_a_pixel_of_no_class_is_not_counted_as_the_first():
    target = torch.tensor([[0.0, 0, 0], [0, 1, 0]]).T.view(1, 3, 1, 2)
    found = interpreted(nn.Identity(), (torch.randn(1, 3, 1, 2), target), list("abc"))
    assert found.confusion_matrix().sum(1).tolist() == [0, 1, 0]


def test_a_critic_that_gives_a_list_is_told_what_to_return():
    generator = nn.Sequential(nn.Linear(64, 1024), nn.Unflatten(1, (1, 32, 32)))
    critic = monai.networks.nets.PatchDiscriminator(2, 4, 1)
    trainer = tb.create_gan_trainer(generator, critic, sgd(generator), sgd(critic))
    with pytest.raises(TypeError, match="returns only its logits"):
        trainer.run([torch.randn(2, 1, 32, 32)])


def test_a_dict_that_the_model_cannot_take_names_prepare_batch():
    model = nn.Sequential(nn.Conv2d(1, 1, 1))
    trainer = tb.create_trainer(model, sgd(model), nn.MSELoss())
    with pytest.raises(TypeError, match=r"\['image', 'label'\].*prepare_batch"):
        trainer.run([{"image": torch.ones(2, 1, 4, 4), "label": torch.ones(2, 1, 4, 4)}])


def test_a_test_set_does_not_stay_in_monais_metric():
    dice, ones, scores = monai.metrics.DiceMetric(), torch.ones(2, 1, 4, 4), []
    evaluator = Engine(lambda engine, batch: (dice(*batch), batch)[1])
    tb.WeightedMean(nn.L1Loss()).attach(evaluator, "loss")
    evaluator.add_event_handler(Events.COMPLETED, lambda: scores.append(dice.aggregate()))
    tb.evaluate(evaluator, [(ones, ones)])
    evaluator.run([(0 * ones, ones)])
    assert scores == [0]
