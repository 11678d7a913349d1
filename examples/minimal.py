"""The smallest complete script: train, validate, log to TensorBoard, and let the doctor watch.

pip install ".[examples]" && python examples/minimal.py
"""

import argparse
import time

import torch
from ignite.metrics import Accuracy, Loss
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import ignite_tb_ext as tb

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--lr", type=float, default=3e-3)
args = parser.parse_args()
log_dir = time.strftime("runs/minimal-%Y%m%d-%H%M%S")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

pixels, labels = load_digits(return_X_y=True)
dataset = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels).long())
train, valid = random_split(dataset, [0.8, 0.2])

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters(), args.lr)
loss_fn = nn.CrossEntropyLoss()

trainer = tb.create_trainer(model, optimizer, loss_fn, device)  # a plain ignite.engine.Engine
evaluator = tb.create_evaluator(model, {"loss": Loss(loss_fn), "accuracy": Accuracy()}, device)
tb.Validate(evaluator, DataLoader(valid, batch_size=256)).attach(trainer)
tb.EpochTable().attach(trainer)
tb.Progress().attach(trainer)

with tb.TensorBoardSink(log_dir) as sink:
    tb.Monitor(sink, evaluator=evaluator, histograms_every=100).attach(trainer)
    tb.RunConfig(sink, args).attach(trainer)
    tb.Doctor(sink).attach(trainer)
    trainer.run(DataLoader(train, batch_size=32, shuffle=True), max_epochs=args.epochs)
print("To see the run: tensorboard --logdir runs")
