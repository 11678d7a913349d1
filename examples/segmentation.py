"""Train a small U-Net to find and name the items in a scene, and look at its masks.

python examples/segmentation.py
python examples/segmentation.py --wandb
torchrun --nproc-per-node 2 examples/segmentation.py --data fashion-mnist
"""

from pathlib import Path

import torch
from ignite.metrics import ConfusionMatrix, Loss, mIoU
from torch.utils.data import TensorDataset

import launch
from data import MEAN, STD, load_data
from ignite_tb_ext import (
    DatasetArtifact,
    KeepBest,
    ModelArtifact,
    Monitor,
    PredictionTable,
    Progress,
    RunConfig,
    Validate,
    create_evaluator,
    create_trainer,
    views,
)
from models import UNet

UNLABELLED = 255
MOST_SCENES = 2000


def main(args):
    data, device = load_data(args.data), launch.device()
    classes = ["background", *data.classes]
    train, test = scenes(data.train), scenes(data.test)

    model = launch.replicated(UNet(train[0][0].shape, len(classes), width=24))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    # Most pixels are background, and the loss should be about the others.
    weights = torch.tensor([0.1] + [1.0] * len(data.classes), device=device)
    loss_fn = torch.nn.CrossEntropyLoss(weights, ignore_index=UNLABELLED)
    trainer = create_trainer(model, optimizer, loss_fn, device)

    metrics = {"loss": Loss(loss_fn), "miou": mIoU(ConfusionMatrix(len(classes), device=device))}
    evaluator = create_evaluator(model, metrics, device)
    Validate(evaluator, launch.evaluation_loader(test, 64)).attach(trainer)
    best = KeepBest(args.log_dir / "best", "miou", mode="max")
    best.attach(trainer)
    Progress().attach(trainer)
    with launch.open_sinks(args.log_dir, args.wandb) as sinks:
        Monitor(sinks, evaluator=evaluator).attach(trainer)
        RunConfig(sinks, args).attach(trainer)
        PredictionTable(
            sinks, views.Image(MEAN, STD), views.Mask(classes, ignore_index=UNLABELLED), n=12
        ).attach(evaluator)
        ModelArtifact(sinks, best).attach(trainer)
        if Path(args.data).is_dir():
            DatasetArtifact(sinks, args.data).attach(trainer)
        trainer.run(launch.training_loader(train, args.batch_size, args.seed), args.epochs)


def scenes(items):
    """Two items side by side on a noisy ground, with a class for each pixel."""
    images, labels = items[:MOST_SCENES]
    count, channels, side, _ = images.shape
    generator = torch.Generator().manual_seed(0)  # the same scenes on every rank
    pictures = torch.full((count, channels, side + side // 2, 2 * side), -1.0)
    masks = torch.zeros(count, *pictures.shape[2:], dtype=torch.int64)
    for left in (0, side):
        tops = torch.randint(side // 2 + 1, (count,), generator=generator).tolist()
        for scene, item in enumerate(torch.randperm(count, generator=generator).tolist()):
            down, across = slice(tops[scene], tops[scene] + side), slice(left, left + side)
            pictures[scene, :, down, across] = images[item]
            brightness = images[item].amax(0)
            masks[scene, down, across][brightness > -0.8] = UNLABELLED  # its faint outline
            masks[scene, down, across][brightness > -0.4] = labels[item] + 1
    noise = 0.1 * torch.randn(pictures.shape, generator=generator)
    return TensorDataset((pictures + noise).clamp(-1, 1), masks)


if __name__ == "__main__":
    parser = launch.argument_parser(__doc__, epochs=5, batch_size=16)
    parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases too")
    args = parser.parse_args()
    with launch.launched("segmentation", args):
        main(args)
