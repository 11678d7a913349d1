"""Train a classifier: from a learning rate sweep, through one-cycle, mixup and SWA, to its errors.

python examples/classifier.py
python examples/classifier.py --data fashion-mnist --accumulate 2 --clip-norm 1
torchrun --nproc-per-node 2 examples/classifier.py
"""

import ignite.distributed as idist
import torch
from ignite.metrics import Accuracy, Loss

import launch
from data import MEAN, STD, load_data
from ignite_tb_ext import (
    AutoResume,
    ClassificationInterpretation,
    EpochTable,
    FreezeLayers,
    GradientAccumulation,
    GradientClipping,
    MixedPrecision,
    Mixup,
    ModelArtifact,
    Monitor,
    OneCycle,
    PredictionTable,
    Progress,
    Regularizer,
    ResetState,
    RunConfig,
    SkipNonFinite,
    Validate,
    WeightAveraging,
    WeightDecay,
    create_evaluator,
    create_trainer,
    lr_find,
    views,
)
from models import RowReader, conv_classifier

MODELS = {"conv": conv_classifier, "recurrent": RowReader}
PRECISIONS = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}
VIEW = views.Image(MEAN, STD)


def main(args):
    data, device = load_data(args.data), launch.device()
    if len(data.classes) < 2:
        raise SystemExit(f"{args.data} has one class. Put each class's pictures in its own folder.")
    loader = launch.training_loader(data.train, args.batch_size, args.seed)
    test_loader = launch.evaluation_loader(data.test)

    model = MODELS[args.model](data.shape, len(data.classes)).to(device)
    freeze(model, args.freeze)
    optimizer = torch.optim.Adam(model.parameters())
    loss_fn = torch.nn.CrossEntropyLoss()
    trainer = create_trainer(launch.replicated(model), optimizer, loss_fn, device)
    for handler in step_handlers(args):
        handler.attach(trainer)
    OneCycle(args.lr or suggested_rate(trainer, loader, args.log_dir)).attach(trainer)

    evaluator = create_evaluator(model, {"loss": Loss(loss_fn), "accuracy": Accuracy()}, device)
    Validate(evaluator, test_loader).attach(trainer)
    if args.swa:  # over the last quarter of the epochs
        start = args.epochs - args.epochs // 4
        WeightAveraging(start, evaluator, every_epochs=args.epochs).attach(trainer)
    AutoResume(args.log_dir / "checkpoints", every=500).attach(trainer)
    EpochTable().attach(trainer)
    Progress().attach(trainer)

    with launch.open_sinks(args.log_dir, args.wandb) as sinks:
        Monitor(sinks, evaluator=evaluator, histograms_every=100).attach(trainer)
        RunConfig(sinks, args).attach(trainer)
        PredictionTable(sinks, VIEW, views.Label(data.classes)).attach(evaluator)
        if args.wandb:
            ModelArtifact(sinks).attach(trainer)
        trainer.run(loader, max_epochs=args.epochs)
        show_errors(model, test_loader, data.classes, sinks, trainer.state.iteration, args.log_dir)


def show_errors(model, loader, classes, sinks, step, folder):
    """Evaluate the final model, and draw its confusion matrix and its worst samples."""
    evaluator = create_evaluator(model, {"accuracy": Accuracy()}, launch.device())
    if isinstance(model, RowReader):
        ResetState().attach(evaluator)
    errors = ClassificationInterpretation(classes, view=VIEW)
    errors.attach(evaluator)
    evaluator.run(loader)
    errors.log(sinks, step)
    if idist.get_rank() == 0:
        errors.plot_confusion_matrix().savefig(folder / "confusion_matrix.png")
        errors.plot_top_losses(16).savefig(folder / "worst_samples.png")
        for actual, predicted, count in errors.most_confused()[:3]:
            print(f"{actual} taken for {predicted}: {count}")
        print(f"Test accuracy: {evaluator.state.metrics['accuracy']:.2%}")


def step_handlers(args):
    """The handlers that shape each step. Any of them go together, in any order."""
    if args.accumulate > 1:
        yield GradientAccumulation(args.accumulate, drop_last=args.drop_last)
    if args.precision != "fp32":
        yield MixedPrecision(
            PRECISIONS[args.precision],
            loss_scale=args.loss_scale or "dynamic",
            master_weights=args.master_weights,
            flat_master=args.flat_master,
        )
    if args.clip_norm or args.clip_value:
        yield GradientClipping(args.clip_norm, max_value=args.clip_value)
    if args.skip_non_finite:
        yield SkipNonFinite()
    if args.weight_decay:
        yield WeightDecay(args.weight_decay, biases=False, normalization=False)
    if args.logit_penalty:
        yield Regularizer(lambda step: args.logit_penalty * step.output.float().square().mean())
    if args.freeze:
        yield FreezeLayers()
    if args.model == "recurrent":
        yield ResetState()
    if args.mixup:
        yield Mixup(args.mixup)


def freeze(model, names):
    layers = dict(model.named_children())
    for name in names:
        if name not in layers:
            raise SystemExit(f"Cannot freeze {name}. Choose among {', '.join(layers)}.")
        layers[name].requires_grad_(False)


def suggested_rate(trainer, loader, log_dir):
    """Sweep once. A resumed run must go on at the rate that it began with."""
    saved = log_dir / "lr.txt"
    if saved.exists():
        return float(saved.read_text())
    curve = lr_find(trainer, loader, start_lr=1e-5, end_lr=1, steps=60)
    if idist.get_rank() == 0:
        print(f"lr_find suggests {curve.suggestion:.2g}")
        curve.plot().savefig(log_dir / "lr_find.png")
        saved.write_text(repr(curve.suggestion))
    return curve.suggestion


def parse_args():
    parser = launch.argument_parser(__doc__, epochs=8, batch_size=32)
    add = parser.add_argument
    add("--model", choices=MODELS, default="conv", help="recurrent brings ResetState")
    add("--wandb", action="store_true", help="log to Weights & Biases too")

    add = parser.add_argument_group("the recipe").add_argument
    add("--lr", type=float, help="the peak of the cycle; by default what lr_find suggests")
    add("--mixup", type=float, default=0.2, metavar="ALPHA", help="0 turns it off")
    add("--no-swa", dest="swa", action="store_false", help="do not average the weights")

    add = parser.add_argument_group("the step").add_argument
    add("--accumulate", type=launch.positive_int, default=1, metavar="BATCHES", help="per update")
    add("--drop-last", action="store_true", help="discard each epoch's short last window")
    add("--precision", choices=PRECISIONS, default="fp32", help="fp16 is slow on a CPU")
    add("--loss-scale", type=float, help="a static scale for fp16; by default it is dynamic")
    add("--master-weights", action="store_true", help="a 16-bit model, with fp32 copies")
    add("--flat-master", action="store_true", help="those copies as one flat tensor")
    add("--clip-norm", type=float, help="the largest norm of all gradients together")
    add("--clip-value", type=float, help="the largest magnitude of any one")
    add("--skip-non-finite", action="store_true", help="drop updates that hold NaN or infinity")
    add("--weight-decay", type=float, metavar="RATE", help="decoupled, as in AdamW")
    add("--logit-penalty", type=float, metavar="WEIGHT", help="a Regularizer on squared logits")
    add("--freeze", nargs="+", default=[], metavar="LAYER", help="such as block1")

    args = parser.parse_args()
    if args.drop_last and args.accumulate == 1:
        parser.error("--drop-last needs --accumulate 2 or more")
    if args.precision == "fp32" and (args.master_weights or args.flat_master or args.loss_scale):
        parser.error("--master-weights, --flat-master and --loss-scale need a 16-bit --precision")
    return args


if __name__ == "__main__":
    args = parse_args()
    with launch.launched("classifier", args):
        main(args)
