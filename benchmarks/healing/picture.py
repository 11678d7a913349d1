"""Draw one run with and without the handlers, for the manual."""

from matplotlib.figure import Figure

from .runs import train
from .tasks import Fashion


def add_arguments(parser):
    parser.add_argument("file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fashion-mnist", default="/usr/share/datasets/fashion-mnist")


def main(args):
    task, faults = Fashion(args.fashion_mnist), ["corrupt batches", "damaged weight"]
    plain, ours = (train(task, args.seed, faults, name, 5) for name in ("unprotected", "ours"))
    figure = Figure((7, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*plain.curve.items(), strict=True), "C3", label="unprotected")
    axes.plot(*zip(*ours.curve.items(), strict=True), "C0", label="SkipSpikes and Recover")
    for code, marker, label in (("skip", "v", "update dropped"), ("rollback", "<", "went back")):
        places = sorted({event.iteration for event in ours.incidents if event.code == code})
        axes.plot(places, [0.15] * len(places), "k" + marker, label=label, markersize=5)
    axes.set(xlabel="iteration", ylabel="validation loss", ylim=(0, 3))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(args.file)
