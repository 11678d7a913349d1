"""Train a small U-Net to restore images, and watch its results sharpen in TensorBoard.

python examples/image_to_image.py
python examples/image_to_image.py --task super-resolution --data fashion-mnist
"""

import math

import torch
import torch.nn.functional as F
from ignite.metrics import PSNR, Loss
from torch.utils.data import TensorDataset

import launch
from data import MEAN, STD, load_data
from ignite_tb_ext import (
    AutoResume,
    EpochTable,
    ImageGrids,
    Monitor,
    OneCycle,
    Progress,
    TensorBoardSink,
    Validate,
    create_evaluator,
    create_trainer,
    views,
)
from models import UNet

DEFAULT_ITERATIONS = 400


def main(args):
    data, device = load_data(args.data), launch.device()
    train, test = (pairs(split, TASKS[args.task]) for split in (data.train, data.test))
    loader = launch.training_loader(train, args.batch_size, args.seed)

    model = UNet(data.shape).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    trainer = create_trainer(launch.replicated(model), optimizer, F.mse_loss, device)
    OneCycle(1e-2).attach(trainer)

    metrics = {"loss": Loss(F.mse_loss), "psnr": PSNR(data_range=2)}
    evaluator = create_evaluator(model, metrics, device)
    Validate(evaluator, launch.evaluation_loader(test)).attach(trainer)
    AutoResume(args.log_dir / "checkpoints", every=100).attach(trainer)
    EpochTable().attach(trainer)
    Progress().attach(trainer)

    with TensorBoardSink(args.log_dir) as sink:
        Monitor(sink, evaluator=evaluator, histograms_every=100).attach(trainer)
        shown = {"train": train[:36], "valid": test[:36]}
        ImageGrids(sink, model, shown, every=20, view=views.Image(MEAN, STD)).attach(trainer)
        trainer.run(loader, max_epochs=args.epochs or math.ceil(DEFAULT_ITERATIONS / len(loader)))

    before, after = psnr(torch.nn.Identity(), test), psnr(model, test)
    launch.say(f"PSNR: {before:.1f} dB before, {after:.1f} dB after")


def psnr(model, dataset):
    evaluator = create_evaluator(model, {"psnr": PSNR(data_range=2)}, launch.device())
    return evaluator.run(launch.evaluation_loader(dataset)).metrics["psnr"]


def pairs(dataset, damage):
    clean = dataset.tensors[0]
    return TensorDataset(damage(clean), clean)


def with_noise(images):
    return images + 0.6 * torch.randn_like(images)


def coarsened(images):
    return F.interpolate(F.avg_pool2d(images, 4), scale_factor=4)


TASKS = {"denoising": with_noise, "super-resolution": coarsened}

if __name__ == "__main__":
    parser = launch.argument_parser(__doc__, epochs=None, batch_size=32)
    parser.add_argument("--task", choices=TASKS, default="denoising")
    args = parser.parse_args()
    with launch.launched("image_to_image", args):
        main(args)
