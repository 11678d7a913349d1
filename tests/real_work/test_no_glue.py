"""Today's models as they come, each against a plain PyTorch loop."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from ignite.metrics import Accuracy
from sklearn.datasets import load_digits
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

import ignite_tb_ext as tb
from tests.support import assert_identical, gradients_of, relative_error, values

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:ignite_tb_ext")]


def downloaded(load, name, **options):
    try:
        return load(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def trained(model, optimizer, data, *handlers, loss_fn=None, epochs=1):
    trainer = tb.create_trainer(model, optimizer, loss_fn)
    for handler in handlers:
        handler.attach(trainer)
    trainer.run(data, max_epochs=epochs)
    return trainer


def in_parts(batch, size):
    return [
        {k: v[at : at + size] for k, v in batch.items()}
        for at in range(0, len(batch["labels"]), size)
    ]


def text(kind):
    """Eight padded sequences, the first ones short."""
    torch.manual_seed(1)
    mask = torch.arange(12) < torch.tensor([2, 3, 2, 4, 12, 9, 11, 6])[:, None]
    ids = torch.randint(3, 30, (8, 12))
    labels = {
        "tokens": ids.masked_fill(~mask, -100),
        "masked": ids.masked_fill(~mask | (torch.rand(8, 12) < 0.3), -100),
        "tags": (ids % 2).masked_fill(~mask, -100),
        "classes": ids[:, 0] % 2,
    }
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels[kind]}


SMALL = {"vocab_size": 30, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
WIDE = {**SMALL, "intermediate_size": 16}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
ARCHITECTURES = {
    "GPT2LMHeadModel": (SMALL, lambda: text("tokens")),
    "LlamaForCausalLM": (WIDE, lambda: text("tokens")),
    "BertForMaskedLM": (WIDE, lambda: text("masked")),
    "BertForTokenClassification": (WIDE, lambda: text("tags")),
    "DistilBertForSequenceClassification": (SMALL, lambda: text("classes")),
    "T5ForConditionalGeneration": ({**SMALL, "d_ff": 16, "d_kv": 8}, lambda: text("tokens")),
    "BartForConditionalGeneration": (
        {"vocab_size": 30, "d_model": 16, **STACKS},
        lambda: text("tokens"),
    ),
    "ViTForImageClassification": (
        {**WIDE, "image_size": 8, "patch_size": 4},
        lambda: {"pixel_values": torch.randn(8, 3, 8, 8), "labels": torch.arange(8) % 2},
    ),
}


def tiny(name):
    """Without dropout, so that the big batch and its parts compute the same."""
    kind = getattr(transformers, name)
    config = kind.config_class(**ARCHITECTURES[name][0], **SPECIAL)
    for setting in [key for key in vars(config) if "drop" in key]:
        setattr(config, setting, 0.0)
    torch.manual_seed(0)
    return kind(config)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_accumulation_micro_batches_and_evaluation_match_one_big_batch(name):
    model, batch = tiny(name), ARCHITECTURES[name][1]()
    (loss := model(**batch).loss).backward()
    expected, optimizer = (
        gradients_of(model.named_parameters()),
        torch.optim.SGD(model.parameters(), 0),
    )
    for data, handler in (
        (in_parts(batch, 3), tb.GradientAccumulation(3)),
        ([batch], tb.Microbatches(3)),
    ):
        trained(model, optimizer, data, handler)
        assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-5
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()})
    assert evaluator.run(in_parts(batch, 3)).metrics["loss"] == pytest.approx(loss.item(), rel=1e-6)


def test_gradient_checkpointing_and_autocast_hide_nothing():
    model, batch, weights = tiny("GPT2LMHeadModel"), text("tokens"), []
    model.gradient_checkpointing_enable()
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0))
    for handler in (tb.GradientAccumulation(2), tb.MixedPrecision(torch.bfloat16)):
        handler.attach(trainer)
    trainer.on(tb.StepEvents.BATCH_ACCUMULATED)(lambda e: weights.append(e.state.step.weight))
    trainer.run(in_parts(batch, 4))
    assert weights == [11 - 4, 38 - 4]  # each sequence's first token is not predicted


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_tables_predict_summary_and_interpretation_find_the_logits(name, sink):
    model, batch = tiny(name).eval(), text("tokens")
    logits, evaluator = model(**batch).logits.detach(), tb.create_evaluator(model)
    found = tb.ClassificationInterpretation(range(30))
    for handler in (tb.PredictionTable(sink, tb.views.Text(), tb.views.Text()), found):
        handler.attach(evaluator)
    evaluator.run(in_parts(batch, 3))
    table = sink.tables["valid/predictions"][0][1]
    assert table["prediction"] == [" ".join(map(str, row)) for row in logits.argmax(-1).tolist()]
    assert table["input"][0] == " ".join(map(str, batch["input_ids"][0].tolist()))
    first = name == "GPT2LMHeadModel"  # a causal model does not predict the first token
    assert found.confusion_matrix().sum() == batch["attention_mask"][:, int(first) :].sum()
    torch.testing.assert_close(tb.predict(model, in_parts(batch, 3)).logits, logits)
    assert tb.summary(model, batch).parameters == model.num_parameters()


PAIRS = [
    ("Good morning.", "Guten Morgen."),
    ("Thank you.", "Danke."),
    ("The old house by the river is for sale.", "Das alte Haus am Fluss steht zum Verkauf."),
    ("We will meet at the station at noon.", "Wir treffen uns mittags am Bahnhof."),
]


def test_t5_is_fine_tuned_and_evaluated(sink):
    name = "google-t5/t5-small"
    tokenizer = downloaded(transformers.AutoTokenizer.from_pretrained, name)
    model = downloaded(transformers.AutoModelForSeq2SeqLM.from_pretrained, name, dropout_rate=0.0)
    collate, reference = (
        transformers.DataCollatorForSeq2Seq(tokenizer),
        copy.deepcopy(model).train(),
    )
    samples = [tokenizer(f"translate English to German: {a}", text_target=b) for a, b in PAIRS]

    def with_schedule(model):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        return optimizer, transformers.get_cosine_schedule_with_warmup(optimizer, 1, 3)

    (optimizer, scheduler), start = with_schedule(reference), copy.deepcopy(model.state_dict())
    for _ in range(3):
        optimizer.zero_grad()
        reference(**collate(samples)).loss.backward()
        optimizer.step()
        scheduler.step()

    (optimizer, scheduler), data = (
        with_schedule(model),
        [collate(samples[:2]), collate(samples[2:])],
    )
    evaluator, prompt = (
        tb.create_evaluator(model, {"loss": tb.WeightedMean()}),
        data[0]["input_ids"][:1],
    )
    handlers = tb.GradientAccumulation(2), tb.Schedule(scheduler), tb.MaxUpdates(3)
    handlers += (
        tb.Validate(evaluator, data),
        tb.Samples(
            sink,
            lambda: tokenizer.batch_decode(model.generate(prompt), skip_special_tokens=True),
            6,
        ),
    )
    trained(model, optimizer, data, *handlers)
    moves = [{n: p - start[n] for n, p in net.named_parameters()} for net in (model, reference)]
    assert relative_error(*moves) < 1e-2  # fp32 rounds such small steps of such large weights
    expected = reference.eval()(**collate(samples)).loss.item()
    assert evaluator.state.metrics["loss"] == pytest.approx(expected, rel=1e-4)
    assert sink.texts["samples"] == [(6, "Guten Morgen.")]


def test_a_lora_model_is_trained_averaged_resumed_and_evaluated(tmp_path):
    peft = pytest.importorskip("peft")

    def lora():
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(tiny("LlamaForCausalLM"), config)
        return model, torch.optim.SGD(model.parameters(), 10)

    def adapters(model):
        return {name: weight for name, weight in model.named_parameters() if "lora" in name}

    (reference, optimizer), batch = lora(), text("tokens")
    for _ in range(3):
        optimizer.zero_grad()
        reference(**batch).loss.backward()
        optimizer.step()
    for updates in (1, 3):
        (model, optimizer), ema = lora(), tb.EMA(0.5)
        evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()})
        handlers = tb.Validate(evaluator, in_parts(batch, 3)), tb.AutoResume(tmp_path), ema
        trained(model, optimizer, [batch], tb.Microbatches(2), tb.MaxUpdates(updates), *handlers)
    assert relative_error(adapters(model), adapters(reference)) < 1e-5
    assert ema.state_dict()["weights"].keys() == adapters(model).keys()
    expected = {"loss": reference(**batch).loss.item(), "ema_loss": ema.model(**batch).loss.item()}
    assert evaluator.state.metrics == pytest.approx(expected, rel=1e-5)


def test_a_pretrained_resnet_is_fine_tuned_with_its_stem_frozen():
    timm = pytest.importorskip("timm")
    options = {"pretrained": True, "num_classes": 10, "drop_path_rate": 0.2}
    model, digits = downloaded(timm.create_model, "resnet18.a1_in1k", **options), load_digits()
    images = F.interpolate(torch.tensor(digits.images[:, None] / 8 - 1).float(), 32).expand(
        -1, 3, -1, -1
    )
    data = list(zip(images.split(32), torch.tensor(digits.target).split(32), strict=True))
    frozen = ["conv1", "bn1", "layer1", "layer2"]
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    reference = copy.deepcopy(model)

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-3)
    for x, y in data[:30]:
        reference.train()
        for name in frozen:
            reference.get_submodule(name).eval()
        optimizer.zero_grad()
        F.cross_entropy(reference(x), y).backward()
        optimizer.step()

    torch.manual_seed(0)
    evaluator, optimizer = (
        tb.create_evaluator(model, {"accuracy": Accuracy()}),
        torch.optim.AdamW(model.parameters(), 1e-3),
    )
    handlers = tb.FreezeLayers(frozen), tb.MaxUpdates(30), tb.Validate(evaluator, data[-8:])
    trained(model, optimizer, data[:-8], *handlers, loss_fn=F.cross_entropy)
    assert_identical(model, reference)
    right = torch.cat([reference.eval()(x).argmax(1) == y for x, y in data[-8:]])
    assert evaluator.state.metrics["accuracy"] == right.double().mean()


def detector(kind):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 5, 4, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    backbone.out_channels, anchors = 8, AnchorGenerator(((16, 32),), ((1.0,),))
    if kind == "RetinaNet":
        return detection.RetinaNet(backbone, 3, 64, 64, anchor_generator=anchors, score_thresh=0)
    # Each image fills these samples, so the terms' denominators are in proportion.
    sizes = {"rpn_batch_size_per_image": 16, "box_batch_size_per_image": 8}
    return detection.FasterRCNN(backbone, 3, 64, 64, rpn_anchor_generator=anchors, **sizes)


def scenes(*counts):
    """Collated as torchvision's references do it."""
    samples = []
    for count in counts:
        corners, image = torch.randint(32, (count, 2)), 0.2 * torch.rand(3, 64, 64)
        for x, y in corners:
            image[0, y : y + 24, x : x + 24] = 1
        boxes = torch.cat([corners, corners + 24], 1).float()
        samples.append((image, {"boxes": boxes, "labels": torch.randint(1, 3, (count,))}))
    return tuple(zip(*samples, strict=True))


@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet"])
def test_a_detector_is_trained_and_evaluated(kind, sink):
    data, model, reference = [scenes(0, 3, 1), scenes(2, 1)], detector(kind), detector(kind)
    optimizer, terms = torch.optim.SGD(reference.parameters(), 0.01), []
    torch.manual_seed(1)
    for images, targets in data * 2:  # one window for each epoch, weighed by images
        terms.append(reference(list(images), list(targets)))
        (sum(terms[-1].values()) * len(images) / 5).backward()
        if len(images) == 2:
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(1)
    evaluator, view = tb.create_evaluator(model), tb.views.Boxes(["none", "a", "b"], threshold=0)
    tb.PredictionTable(sink, tb.views.Image(), view).attach(evaluator)
    handlers = (
        tb.GradientAccumulation(2),
        tb.LossLogger(sink, every=1),
        tb.Validate(evaluator, data),
    )
    trained(model, torch.optim.SGD(model.parameters(), 0.01), data, *handlers, epochs=2)
    assert relative_error(model.state_dict(), reference.state_dict()) < 1e-6
    for name in terms[0]:
        windows = zip(terms[::2], terms[1::2], strict=True)
        expected = [(3 * first[name] + 2 * second[name]).item() / 5 for first, second in windows]
        assert values(sink.scalars[f"train/loss_terms/{name}"]) == pytest.approx(expected, rel=1e-3)
    expected = [found for images, _ in data for found in model.eval()(list(images))]
    assert_identical(tb.predict(model, data), expected)
    assert_identical(evaluator.state.output[0], expected[3:])
    assert len(sink.tables["valid/predictions"][0][1].rows) == 5


@pytest.mark.parametrize("size", [1, 2])
def test_retinanets_loss_is_a_mean_over_images_although_the_first_have_as_many_anchors(size):
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU())
    backbone.out_channels, anchors = 32, AnchorGenerator(((16,),), ((1.0,),))
    model = detection.RetinaNet(backbone, 3, 32, 32, anchor_generator=anchors)
    corners = torch.tensor([[0.0, 0, 16, 16], [8, 8, 24, 24], [16, 0, 32, 16]])
    counts = [1] * (2 * size) + [1] * size + [3] * size
    targets = [{"boxes": corners[:n], "labels": torch.ones(n).long()} for n in counts]
    images, last = list(torch.rand(4 * size, 3, 32, 32)), slice(2 * size, None)
    loss = sum(model(images[last], targets[last]).values())
    expected = torch.autograd.grad(loss, [*model.parameters()])
    data = [(images[at : at + size], targets[at : at + size]) for at in range(0, 4 * size, size)]
    trained(model, torch.optim.SGD(model.parameters(), 0), data, tb.GradientAccumulation(2))
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


class Diffusion(nn.Module):
    """DDPM on 8×8 digits, which returns its own loss."""

    STEPS = 20

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(65, 128), nn.SiLU(), nn.Dropout(0.1), nn.Linear(128, 64))
        self.register_buffer("angles", torch.linspace(0.02, math.pi / 2 - 0.1, self.STEPS))

    def noise_in(self, x, angle):
        return self.net(
            torch.cat([x.flatten(1), angle.expand(len(x), 1, 1, 1).flatten(1)], 1)
        ).view_as(x)

    def forward(self, x):
        angle, noise = (
            self.angles[torch.randint(self.STEPS, (len(x), 1, 1, 1))],
            torch.randn_like(x),
        )
        return F.mse_loss(self.noise_in(angle.cos() * x + angle.sin() * noise, angle), noise)

    def sample(self):
        x = torch.randn(16, 1, 8, 8)
        for now, then in zip(
            self.angles.flip(0), [*self.angles.flip(0)[1:], torch.tensor(0)], strict=True
        ):
            noise = self.noise_in(x, now)
            x = then.cos() * ((x - now.sin() * noise) / now.cos()).clamp(-1, 1) + then.sin() * noise
        return x


def test_a_diffusion_model_is_sampled_from_its_ema(sink):
    data = torch.tensor(load_digits().images[:640, None] / 8 - 1).float().split(64)
    reference = Diffusion()
    optimizer = torch.optim.Adam(reference.parameters())
    rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    average = torch.optim.swa_utils.AveragedModel(reference, multi_avg_fn=rule)
    for x in data * 2:
        optimizer.zero_grad()
        reference(x).backward()
        optimizer.step()
        average.update_parameters(reference)
    torch.manual_seed(0)
    sink.image("expected", average.module.eval().sample().detach(), 20)

    model, ema = Diffusion(), tb.EMA(0.9)
    handlers = ema, tb.MaxUpdates(20), tb.Samples(sink, lambda: ema.model.sample(), every=5)
    trained(model, torch.optim.Adam(model.parameters()), data, *handlers)
    assert_identical(model, reference)
    assert_identical(ema.model, average.module)
    assert_identical(sink.images["samples"][-1], sink.images["expected"][0])
