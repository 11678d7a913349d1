"""Held-out correct scripts, written without sight of the doctor's checks."""

import copy

import torch
from ignite.engine import Engine, Events
from sklearn.datasets import load_breast_cancer, make_moons
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchvision import models, ops
from torchvision.transforms import v2

import ignite_tb_ext as tb

from .held_out_parts import (
    LETTERS,
    accuracy,
    by_hand,
    conv_block,
    dict_loader,
    digits,
    discs,
    hits,
    infer,
    loader,
    mlp,
    r_squared,
    split,
    supervised,
    text,
    update,
    valid_loader,
    with_own_loss,
)
from .script import Script, healthy

ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}

# Images


@healthy
def h_regnet_with_random_erasing() -> Script:
    """A torchvision RegNet with random erasing, label smoothing, Nesterov SGD and one cycle."""
    train, valid = digits(16)
    blocks = models.regnet.BlockParams([1, 1], [16, 32], [8, 8], [1.0, 1.0], [1, 2], 0.25)
    model = models.RegNet(blocks, num_classes=10, stem_width=16)
    erase = v2.RandomErasing(0.25, scale=(0.02, 0.15))

    def collate(samples):
        images, labels = zip(*samples, strict=True)
        return torch.stack([erase(i) for i in images]).repeat(1, 3, 1, 1), torch.stack(labels)

    data = DataLoader(TensorDataset(*train), 20, shuffle=True, collate_fn=collate)
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=3 * len(data))
    valid = valid[0].repeat(1, 3, 1, 1), valid[1]
    loss_fn = nn.CrossEntropyLoss(label_smoothing=0.1)
    script = supervised("ignite", model, optimizer, loss_fn, data, valid, 3)
    script.trainer.on(Events.ITERATION_COMPLETED)(lambda: scheduler.step())
    return script


@healthy
def h_convnext_with_mixup() -> Script:
    """A timm ConvNeXt with layer scale, stochastic depth, mixup and a cosine schedule."""
    from timm.models import ConvNeXt
    from timm.optim import create_optimizer_v2

    train, valid = digits(32)
    stages = {"depths": (1, 1, 1, 1), "dims": (16, 16, 24, 32), "kernel_sizes": 3}
    model = ConvNeXt(1, 10, drop_path_rate=0.1, **stages)
    optimizer = create_optimizer_v2(model, "adamw", lr=3e-3, weight_decay=0.05)
    data = loader(train, 20)
    script = supervised("library", model, optimizer, nn.CrossEntropyLoss(), data, valid, 3)
    tb.Mixup(0.2).attach(script.trainer)
    tb.Schedule(lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(data))).attach(script.trainer)
    return script


@healthy
def h_vit_with_muon() -> Script:
    """A timm vision transformer: Muon for its blocks' matrices, and AdamW for the rest."""
    from timm.models import VisionTransformer

    train, valid = digits()
    model = VisionTransformer(8, 4, 1, 10, embed_dim=32, depth=2, num_heads=2, mlp_ratio=2)
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices, 0.01), AdamW(others, 2e-3)]
    return supervised("library", model, optimizers, nn.CrossEntropyLoss(), loader(train), valid, 5)


@healthy
def h_segformer_with_void_pixels() -> Script:
    """A SegFormer for semantic segmentation, with an unlabelled border and a polynomial decay."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    images, masks = discs(340)
    labels = F.pad(masks[:, 0, 1:-1, 1:-1].long(), (1, 1, 1, 1), value=255)
    train, valid = split(images, labels)
    config = SegformerConfig(
        num_channels=1,
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[3, 3],
        strides=[2, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
    )
    model = SegformerForSemanticSegmentation(config)

    def score():
        logits = F.interpolate(infer(model, valid[0]).logits, 16, mode="bilinear")
        found, true = (logits.argmax(1) == 1) & (valid[1] != 255), valid[1] == 1
        return (found & true).sum() / (found | true).sum()

    optimizer = AdamW(model.parameters(), 3e-3)
    data = dict_loader(4, pixel_values=train[0], labels=train[1])
    valid_data = dict_loader(64, False, pixel_values=valid[0], labels=valid[1])
    script = with_own_loss(model, optimizer, data, valid_data, 3, score)
    tb.Schedule(lr_scheduler.PolynomialLR(optimizer, 3 * len(data), 0.9)).attach(script.trainer)
    return script


@healthy
def h_box_regression() -> Script:
    """A convolutional network that puts a box around an object, by L1 and generalized IoU."""
    images, masks = discs(800)
    corners = ops.masks_to_boxes(masks[:, 0]) + torch.tensor([0, 0, 1, 1])
    train, valid = split(images, corners / 16)
    model = nn.Sequential(conv_block(1, 8), nn.MaxPool2d(2), conv_block(8, 16), nn.MaxPool2d(2))
    model.extend([mlp(256, 64, 4), nn.Sigmoid()])

    def loss_fn(output, true):
        boxes = ops.box_convert(output, "cxcywh", "xyxy")
        return 5 * F.l1_loss(boxes, true) + 2 * ops.generalized_box_iou_loss(boxes, true, "mean")

    def score():
        boxes = ops.box_convert(infer(model, valid[0]), "cxcywh", "xyxy")
        return ops.box_iou(boxes, valid[1]).diagonal().mean()

    optimizer = AdamW(model.parameters(), 2e-3)
    return supervised("ignite", model, optimizer, loss_fn, loader(train, 16), valid, 7, score)


@healthy
def h_crnn_with_ctc() -> Script:
    """A convolutional and recurrent reader of three-digit numbers, trained with CTC."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.columns = nn.Sequential(nn.Conv1d(8, 48, 6, 2, 2), nn.BatchNorm1d(48), nn.ReLU())
            self.gru = nn.GRU(48, 32, batch_first=True, bidirectional=True)
            self.head = nn.Linear(64, 11)

        def forward(self, strips):
            return self.head(self.gru(self.columns(strips).transpose(1, 2))[0]).log_softmax(2)

    def numbers(images, labels):
        chosen = torch.randint(len(images), (len(images), 3))
        return torch.cat(images[chosen, 0].unbind(1), 2), labels[chosen] + 1

    def loss_fn(scores, labels):
        return F.ctc_loss(scores.transpose(0, 1), labels, [12] * len(labels), [3] * len(labels))

    def score():
        paths = [path.unique_consecutive() for path in infer(model, valid[0]).argmax(2)]
        pairs = zip(paths, valid[1], strict=True)
        return sum(torch.equal(path[path > 0], true) for path, true in pairs) / len(paths)

    train, valid = (numbers(*part) for part in digits())
    model = Reader()
    optimizer = Adam(model.parameters(), 1e-2)
    return supervised("hand", model, optimizer, loss_fn, loader(train, 20), valid, 3, score)


# Text


@healthy
def h_mixtral_pretraining() -> Script:
    """A mixture-of-experts language model with its router loss, warm-up and accumulation."""
    from transformers import MixtralConfig, MixtralForCausalLM, get_cosine_schedule_with_warmup

    train, valid = text(16, 960)
    config = MixtralConfig(
        vocab_size=len(LETTERS),
        num_key_value_heads=1,
        num_local_experts=4,
        output_router_logits=True,
        **ENCODER,
    )
    model = MixtralForCausalLM(config)

    def score():
        return hits(infer(model, valid).logits[:, :-1], valid[:, 1:])

    optimizer = AdamW(model.parameters(), 6e-3, betas=(0.9, 0.95), weight_decay=0.1)
    data = dict_loader(12, input_ids=train, labels=train)
    valid_data = dict_loader(48, False, input_ids=valid, labels=valid)
    script = with_own_loss(model, optimizer, data, valid_data, 3, score)
    tb.GradientAccumulation(2).attach(script.trainer)
    tb.GradientClipping(1.0).attach(script.trainer)
    tb.Schedule(get_cosine_schedule_with_warmup(optimizer, 10, 108)).attach(script.trainer)
    return script


@healthy
def h_electra_tagging_with_padding() -> Script:
    """An ELECTRA encoder that marks where words begin in padded text without spaces."""
    from transformers import ElectraConfig, ElectraForTokenClassification

    def examples(passages):
        for ids in passages:
            kept = ids[1:] != 0
            yield ids[1:][kept], (ids[:-1] == 0)[kept].long()

    def collate(samples):
        ids, labels = zip(*samples, strict=True)
        ids = nn.utils.rnn.pad_sequence(ids, batch_first=True)
        labels = nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    def score():
        batch = collate(valid)
        logits, labels = infer(model, **batch).logits, batch["labels"]
        margin = logits[..., 1] - logits[..., 0]
        return (margin[labels == 1][:, None] > margin[labels == 0]).float().mean()  # ROC area

    train, valid = (list(examples(part)) for part in text(20, 1200))
    config = ElectraConfig(
        vocab_size=len(LETTERS), embedding_size=32, max_position_embeddings=32, **ENCODER
    )
    model = ElectraForTokenClassification(config)
    data = DataLoader(train, 16, shuffle=True, collate_fn=collate)
    valid_data = DataLoader(valid, 64, collate_fn=collate)
    return with_own_loss(model, AdamW(model.parameters(), 2e-3), data, valid_data, 3, score)


@healthy
def h_bart_sorts_sequences() -> Script:
    """A BART encoder and decoder that learn to sort six tokens, with teacher forcing."""
    from transformers import BartConfig, BartForConditionalGeneration

    ids = torch.randint(3, 15, (1600, 6))
    train, valid = split(ids, ids.sort().values)
    config = BartConfig(
        vocab_size=15,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        max_position_embeddings=8,
    )
    model = BartForConditionalGeneration(config)

    def batch_loss(source, target):
        return model(source, labels=target).loss

    def score():
        return hits(infer(model, valid[0], labels=valid[1]).logits, valid[1])

    optimizer = AdamW(model.parameters(), 3e-3)
    return by_hand(model, optimizer, batch_loss, loader(train), valid_loader(valid), 5, score)


@healthy
def h_dpo_with_lora() -> Script:
    """Direct preference optimization of LoRA adapters on Qwen3: real text over its reverse."""
    from peft import LoraConfig, get_peft_model
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(vocab_size=len(LETTERS), num_key_value_heads=1, head_dim=16, **ENCODER)
    adapters = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj", "down_proj"])
    model = get_peft_model(Qwen3ForCausalLM(config), adapters)

    def preference(ids):
        both = torch.cat([ids, ids.flip(1)])
        logits = model(input_ids=both).logits[:, :-1].transpose(1, 2)
        chosen, rejected = F.cross_entropy(logits, both[:, 1:], reduction="none").sum(1).chunk(2)
        return rejected - chosen

    def batch_loss(ids, reference):
        return -F.logsigmoid(0.1 * (preference(ids) - reference)).mean()

    @torch.no_grad()
    def score():
        return (preference(valid[0]) > valid[1]).float().mean()

    with torch.no_grad(), model.disable_adapter():
        train, valid = ((ids, preference(ids)) for ids in text(12, 600))
    optimizer = AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
    return by_hand(model, optimizer, batch_loss, loader(train, 8), valid_loader(valid), 3, score)


@healthy
def h_lstm_with_carried_state() -> Script:
    """A weight-tied LSTM on unshuffled streams, with truncated backpropagation and clipped SGD."""

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(len(LETTERS), 64)
            nn.init.uniform_(self.embed.weight, -0.1, 0.1)
            self.lstm = nn.LSTM(64, 64)
            self.head = nn.Linear(64, len(LETTERS))
            self.head.weight = self.embed.weight

        def forward(self, ids, state=None):
            output, state = self.lstm(self.embed(ids), state)
            return self.head(output), state

    train, valid = (ids.T for ids in text(1501, 18))
    data = [(train[at : at + 20], train[at + 1 : at + 21]) for at in range(0, 1500, 20)]
    model = LanguageModel()
    optimizer = SGD(model.parameters(), 4.0)
    state = None

    def step(engine, batch):
        nonlocal state
        model.train()
        if (engine.state.iteration - 1) % len(data) == 0:
            state = None
        logits, state = model(batch[0], state)
        state = tuple(part.detach() for part in state)
        loss = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        return loss.item()

    def score():
        return hits(infer(model, valid[:-1])[0], valid[1:])

    return Script(Engine(step), data, 5, score, model, optimizer)


# Representations and generative models


@healthy
def h_clip_with_digit_names() -> Script:
    """CLIP's contrastive training on digits and their names, scored by picking the right name."""
    from transformers import CLIPConfig, CLIPModel

    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    names = torch.tensor([[LETTERS.index(letter) for letter in f"{word:5}."] for word in words])
    tower = {**ENCODER, "num_hidden_layers": 1}
    tokens = {"bos_token_id": 0, "pad_token_id": 0, "eos_token_id": LETTERS.index(".")}
    config = CLIPConfig(
        text_config={"vocab_size": len(LETTERS), "max_position_embeddings": 6, **tokens, **tower},
        vision_config={"image_size": 8, "patch_size": 4, "num_channels": 1, **tower},
        projection_dim=16,
    )
    model = CLIPModel(config)
    train, valid = digits()

    def batch_loss(images, labels):
        return model(names[labels], images, return_loss=True).loss

    def score():
        return hits(infer(model, names, valid[0]).logits_per_image, valid[1])

    optimizer = AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98))
    data, valid_data = loader(train, 20), loader(valid, 20, shuffle=False)
    return by_hand(model, optimizer, batch_loss, data, valid_data, 3, score)


@healthy
def h_vq_vae() -> Script:
    """A VQ-VAE with a straight-through gradient, a codebook loss and a commitment loss."""

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(64, 96, 32), mlp(32, 96, 64)
            self.codebook = nn.Parameter(0.1 * torch.randn(32, 4))

        def forward(self, pixel_values):
            latent = self.encoder(pixel_values).view(-1, 4)
            codes = self.codebook[torch.cdist(latent, self.codebook).argmin(1)]
            passed = latent + (codes - latent).detach()
            rebuilt = self.decoder(passed.view(-1, 32)).view_as(pixel_values)
            loss = F.mse_loss(rebuilt, pixel_values) + F.mse_loss(codes, latent.detach())
            return {"loss": loss + 0.25 * F.mse_loss(latent, codes.detach()), "rebuilt": rebuilt}

    def score():
        return r_squared(infer(model, valid)["rebuilt"], valid)

    (train, _), (valid, _) = digits()
    model = Autoencoder()
    data = dict_loader(32, pixel_values=train)
    valid_data = dict_loader(128, False, pixel_values=valid)
    return with_own_loss(model, Adam(model.parameters(), 2e-3), data, valid_data, 10, score)


@healthy
def h_flow_matching_with_averaged_weights() -> Script:
    """Flow matching on two moons, sampled from a moving average of the weights."""
    points = torch.tensor(make_moons(8000, noise=0.05)[0], dtype=torch.float32)
    train, valid = split((points - points.mean(0)) / points.std(0))
    model = mlp(3, 96, 96, 96, 2, activation=nn.SiLU)
    blend = torch.optim.swa_utils.get_ema_multi_avg_fn(0.95)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=blend)

    def batch_loss(real):
        noise, time = torch.randn_like(real), torch.rand(len(real), 1)
        return F.mse_loss(model(torch.cat([noise.lerp(real, time), time], 1)), real - noise)

    def score():
        """The share of samples near a real point."""
        x = torch.randn(1000, 2)
        for time in torch.arange(20) / 20:
            x = x + infer(average, torch.cat([x, time.expand(1000, 1)], 1)) / 20
        return (torch.cdist(x, valid[0]).amin(1) < 0.1).float().mean()

    def follow():
        average.update_parameters(model)

    optimizer = AdamW(model.parameters(), 5e-3)
    data = loader(train, 128)
    return by_hand(model, optimizer, batch_loss, data, valid_loader(valid), 10, score, follow)


@healthy
def h_conditional_hinge_gan() -> Script:
    """A class-conditional GAN with a hinge loss, scored by the class nearest to each sample."""

    class Conditioned(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def forward(self, x, labels):
            return self.body(torch.cat([x, 4 * F.one_hot(labels, 10)], 1))

    (images, labels), _ = digits()
    real = 2 * images.flatten(1) - 1
    generator = Conditioned(mlp(26, 128, 64).append(nn.Tanh()))
    critic = Conditioned(mlp(74, 128, 1, activation=lambda: nn.LeakyReLU(0.2)))

    def score():
        wanted = torch.arange(500) % 10
        made = infer(generator, torch.randn(500, 16), wanted)
        return (labels[torch.cdist(made, real).argmin(1)] == wanted).float().mean()

    optimizers = [Adam(net.parameters(), 3e-3, betas=(0.5, 0.999)) for net in (generator, critic)]
    trainer = tb.create_gan_trainer(
        generator, critic, *optimizers, latent_dim=16, loss="hinge", conditional=True
    )
    return Script(trainer, loader((real, labels), 64), 18, score)


# Series, tables, graphs, physics and control


@healthy
def h_patch_tst_forecast() -> Script:
    """PatchTST forecasts two seasonal series, and is validated on a later stretch of time."""
    from transformers import PatchTSTConfig, PatchTSTForPrediction

    time = torch.arange(1400.0)[:, None]
    series = 20 + 3 * torch.sin(time / torch.tensor([2.0, 3.5])) + 0.4 * torch.randn(1400, 2)

    def windows(stretch):
        cut = stretch.unfold(0, 40, 1).transpose(1, 2)
        return {"past_values": cut[:, :32], "future_values": cut[:, 32:]}

    def score():
        forecast = infer(model, valid["past_values"]).prediction_outputs
        return r_squared(forecast, valid["future_values"])

    train, valid = windows(series[:1150]), windows(series[1150:])
    config = PatchTSTConfig(
        num_input_channels=2,
        context_length=32,
        prediction_length=8,
        patch_length=8,
        patch_stride=8,
        d_model=16,
        ffn_dim=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        pooling_type=None,
    )
    model = PatchTSTForPrediction(config)
    data, valid_data = dict_loader(24, **train), dict_loader(128, False, **valid)
    return with_own_loss(model, AdamW(model.parameters(), 2e-3), data, valid_data, 5, score)


@healthy
def h_tabular_focal_loss() -> Script:
    """A self-normalizing network on a medical table, with balanced sampling and a focal loss."""
    x, y = (torch.tensor(a, dtype=torch.float32) for a in load_breast_cancer(return_X_y=True))
    (x, y), (valid_x, valid_y) = split(x, y[:, None])
    valid = (valid_x - x.mean(0)) / x.std(0), valid_y
    weights = torch.where(y[:, 0] == 1, 1 / y.sum(), 1 / (1 - y).sum())
    rows = TensorDataset((x - x.mean(0)) / x.std(0), y)
    data = DataLoader(rows, 16, sampler=WeightedRandomSampler(weights, len(y)))
    model = mlp(30, 32, 32, 1, activation=lambda: nn.Sequential(nn.SELU(), nn.AlphaDropout(0.05)))

    def loss_fn(logits, labels):
        return ops.sigmoid_focal_loss(logits, labels, alpha=-1, reduction="mean")

    def score():
        return ((infer(model, valid[0]) > 0) == valid[1]).float().mean()

    optimizer = torch.optim.RAdam(model.parameters(), 2e-3)
    return supervised("ignite", model, optimizer, loss_fn, data, valid, 9, score)


@healthy
def h_graph_convolution_on_few_labels() -> Script:
    """A graph convolutional network on one whole graph, with a fifth of its nodes labelled."""
    labels = torch.arange(400) % 4
    edges = (torch.rand(400, 400) < torch.where(labels[:, None] == labels, 0.04, 0.005)).triu(1)
    edges = (edges | edges.T) + torch.eye(400)
    scale = edges.sum(1).rsqrt()
    features = 0.35 * torch.randn(4, 24)[labels] + torch.randn(400, 24)

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("adjacency", scale[:, None] * edges * scale)
            self.first, self.second = nn.Linear(24, 16), nn.Linear(16, 4)
            self.dropout = nn.Dropout(0.5)

        def forward(self, x):
            x = (self.adjacency @ self.first(self.dropout(x))).relu()
            return self.adjacency @ self.second(self.dropout(x))

    known = torch.arange(400) < 80
    train, valid = ((features, labels.masked_fill(hidden, -100)) for hidden in (~known, known))
    model = Network()
    optimizer = Adam(model.parameters(), 1e-2, weight_decay=5e-4)
    trainer = tb.create_trainer(model, optimizer, F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(F.cross_entropy)})
    return Script(
        trainer,
        [train],
        200,
        lambda: accuracy(model, *valid),
        evaluator=evaluator,
        valid_data=[valid],
    )


@healthy
def h_physics_informed_heat_equation() -> Script:
    """A network that solves the heat equation from its residual and its boundary values alone."""
    model = mlp(2, 32, 32, 32, 1, activation=nn.Tanh)
    optimizer = Adam(model.parameters(), 5e-3)

    def slope(values, points):
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

    def temperature(points):
        return model(4 * points - 2)[:, 0]

    def step(engine, batch):
        points = batch[0].clone().requires_grad_()
        along_x, along_t = slope(temperature(points), points).unbind(1)
        residual = along_t - 0.1 * slope(along_x, points)[:, 0]
        x, t = batch[0].unbind(1)
        start = temperature(torch.stack([x, 0 * t], 1)) - torch.sin(torch.pi * x)
        ends = temperature(torch.stack([x.round(), t], 1))
        loss = residual.square().mean() + 5 * (start.square().mean() + ends.square().mean())
        return update(optimizer, loss)

    @torch.no_grad()
    def score():
        points = torch.rand(1000, 2)
        exact = torch.sin(torch.pi * points[:, 0]) * torch.exp(-0.1 * torch.pi**2 * points[:, 1])
        return r_squared(temperature(points), exact)

    return Script(Engine(step), loader([torch.rand(5120, 2)], 64), 5, score, model, optimizer)


@healthy
def h_offline_double_dqn() -> Script:
    """Double DQN with a target network, on logged random moves in a grid with one goal."""
    moves = torch.tensor([[0, 1], [0, -1], [1, 0], [-1, 0]])

    def move(places, actions):
        places = (places + moves[actions]).clamp(0, 4)
        return places, (places == torch.tensor([3, 1])).all(1)

    def observe(places):
        return F.one_hot(places, 5).flatten(1).float()

    places, actions = torch.randint(5, (4096, 2)), torch.randint(4, (4096,))
    following, arrived = move(places, actions)
    data = loader((observe(places), actions, observe(following), arrived), 64)
    model = mlp(10, 64, 64, 4)
    target = copy.deepcopy(model).requires_grad_(False)
    optimizer = Adam(model.parameters(), 2e-3)

    def step(engine, batch):
        before, action, after, done = batch
        with torch.no_grad():
            later = target(after).gather(1, model(after).argmax(1, keepdim=True))[:, 0]
        value = model(before).gather(1, action[:, None])[:, 0]
        return update(optimizer, F.smooth_l1_loss(value, torch.where(done, 1.0, 0.9 * later)))

    def score():
        """The share of starts from which the greedy policy reaches the goal in six moves."""
        places = torch.cartesian_prod(torch.arange(5), torch.arange(5))
        reached = torch.zeros(25, dtype=torch.bool)
        for _ in range(6):
            places, done = move(places, infer(model, observe(places)).argmax(1))
            reached |= done
        return reached.float().mean()

    trainer = Engine(step)

    @trainer.on(Events.ITERATION_COMPLETED(every=30))
    def refresh_target():
        target.load_state_dict(model.state_dict())

    return Script(trainer, data, 6, score, model, optimizer)
