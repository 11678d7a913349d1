"""Fine-tune a pretrained ResNet on a folder of pictures that has a sub-folder for each class.

pip install ".[pretrained]" && python examples/fine_tuning.py
python examples/fine_tuning.py --data ~/pets --size 224
"""

import argparse
import time
from pathlib import Path

import timm
import torch
from ignite.metrics import Accuracy, Loss
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Subset, random_split
from torchvision.datasets import ImageFolder

import ignite_tb_ext as tb

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, help="by default scikit-learn's digits")
parser.add_argument("--model", default="resnet18.a1_in1k", help="a name in timm")
parser.add_argument("--size", type=int, default=48, help="in pixels; for photos, take 224")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--lr", type=float, default=2e-3, help="the backbone's; the head's is 10 times")
args = parser.parse_args()
log_dir = Path(time.strftime("runs/fine_tuning-%Y%m%d-%H%M%S"))
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

folder = args.data or Path("runs/digits")
if args.data is None:
    for index, (pixels, label) in enumerate(zip(*load_digits(return_X_y=True), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((pixels.reshape(8, 8) * 255 / 16).astype("uint8"))
        picture.resize((64, 64)).save(folder / f"{label}/{index}.png")

plain, augmented = ImageFolder(folder), ImageFolder(folder)
model = timm.create_model(args.model, pretrained=True, num_classes=len(plain.classes)).to(device)
config = timm.data.resolve_data_config({"img_size": args.size, "crop_pct": 1.0}, model=model)
plain.transform = timm.data.create_transform(**config)
augmented.transform = timm.data.create_transform(
    **config, is_training=True, scale=(0.8, 1), hflip=0
)
train, valid = random_split(augmented, [0.8, 0.2])
loader = DataLoader(train, batch_size=32, shuffle=True)

head = list(model.get_classifier().parameters())
backbone = [weight for weight in model.parameters() if weight not in set(head)]
optimizer = torch.optim.AdamW([{"params": backbone}, {"params": head}], fused=True)
loss_fn = torch.nn.CrossEntropyLoss()

trainer = tb.create_trainer(model, optimizer, loss_fn, device)
tb.OneCycle([args.lr, 10 * args.lr]).attach(trainer)  # the new head has more to learn
evaluator = tb.create_evaluator(model, {"loss": Loss(loss_fn), "accuracy": Accuracy()}, device)
tb.Validate(evaluator, DataLoader(Subset(plain, valid.indices), batch_size=64)).attach(trainer)
tb.EpochTable().attach(trainer)
tb.Progress().attach(trainer)
best = tb.KeepBest(log_dir / "best", "accuracy", mode="max")
best.attach(trainer)

with tb.TensorBoardSink(log_dir) as sink:
    tb.Monitor(sink, evaluator=evaluator, loss_every=5, stats_every=20).attach(trainer)
    view = tb.views.Image(config["mean"], config["std"])
    tb.PredictionTable(sink, view, tb.views.Label(plain.classes)).attach(evaluator)
    tb.RunConfig(sink, args).attach(trainer)
    tb.Doctor(sink).attach(trainer)
    trainer.run(loader, max_epochs=args.epochs)
best.load()
torch.save({"model": model.state_dict(), "classes": plain.classes}, log_dir / "model.pt")
print(f"The model is in {log_dir}. To see the run: tensorboard --logdir runs")
