"""Fine-tune a model from the Hugging Face hub to classify texts.

pip install ".[pretrained]" && python examples/hugging_face.py
python examples/hugging_face.py --csv reviews.csv --model distilbert/distilbert-base-uncased
"""

import argparse
import csv
import inspect
import time

import torch
from ignite.metrics import Accuracy
from scipy import integrate, linalg, ndimage, optimize
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import ignite_tb_ext as tb

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--csv", help="with the columns text and label; by default SciPy's docstrings")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or a folder")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=2e-4)
args = parser.parse_args()
log_dir = time.strftime("runs/hugging_face-%Y%m%d-%H%M%S")
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

if args.csv:
    with open(args.csv, encoding="utf-8-sig", newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
else:  # from the first line of a function's docstring, tell which package it is in
    packages = integrate, linalg, ndimage, optimize
    docs = [(inspect.getdoc(getattr(p, name)), p.__name__) for p in packages for name in p.__all__]
    rows = list({doc.splitlines()[0]: package for doc, package in docs if doc}.items())
names = sorted({label for _, label in rows})

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(
    args.model, id2label=dict(enumerate(names)), ignore_mismatched_sizes=True, dtype=torch.float32
).to(device)
samples = [{**tokenizer(text, truncation=True), "labels": names.index(name)} for text, name in rows]
train, valid = random_split(samples, [0.8, 0.2])
pad = DataCollatorWithPadding(tokenizer)

optimizer = torch.optim.AdamW(model.parameters(), fused=True)
trainer = tb.create_trainer(model, optimizer, device=device)  # no loss_fn: the model returns it
tb.OneCycle(args.lr, momentums=None, pct_start=0.1).attach(trainer)
tb.GradientClipping(max_norm=1.0).attach(trainer)
evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(), "accuracy": Accuracy()}, device)
tb.Validate(evaluator, DataLoader(valid, batch_size=64, collate_fn=pad)).attach(trainer)
tb.EpochTable().attach(trainer)
tb.Progress().attach(trainer)

with tb.TensorBoardSink(log_dir) as sink:
    tb.Monitor(sink, evaluator=evaluator, loss_every=5, stats_every=20).attach(trainer)
    tb.RunConfig(sink, args).attach(trainer)
    tb.Doctor(sink).attach(trainer)
    trainer.run(DataLoader(train, batch_size=16, shuffle=True, collate_fn=pad), args.epochs)
model.save_pretrained(f"{log_dir}/model")
tokenizer.save_pretrained(f"{log_dir}/model")
print(f"The model is in {log_dir}/model. To see the run: tensorboard --logdir runs")
