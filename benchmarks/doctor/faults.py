"""Seeded sick and healthy runs on real data.

No threshold was tuned on the `held-out` settings.
A run counts only if measurements of its own confirm that it is sick, or healthy, as it was meant
to be. A fault is caught if its code and place are given within 300 iterations of its start.
"""

from pathlib import Path
from statistics import median

import torch

from .healthy import HEALTHY
from .models import Setting
from .runs import judge
from .sick import SICK


def suites(fashion):
    return {
        "tuning": [
            Setting("digits", width=32, depth=2, batch=32, seed=0),
            Setting("digits", width=64, depth=3, batch=16, seed=1),
            Setting(fashion, width=48, depth=2, batch=32, seed=2),
            Setting("digits", width=96, depth=4, batch=24, seed=101, variant=True),
            Setting("digits", width=40, depth=2, batch=64, seed=102),
            Setting(fashion, width=72, depth=3, batch=20, seed=103, variant=True),
        ],
        "held-out": [
            Setting("digits", width=56, depth=3, batch=28, seed=201, variant=True),
            Setting("digits", width=80, depth=2, batch=48, seed=202),
            Setting(fashion, width=64, depth=2, batch=24, seed=203, variant=True),
        ],
    }


def add_arguments(parser):
    parser.add_argument("suite", choices=suites(None), nargs="?", default="held-out")
    parser.add_argument("--only", default="", help="run the cases whose name has this in it")
    parser.add_argument(
        "--fashion-mnist",
        default="/usr/share/datasets/fashion-mnist",
        help="a folder with its gzipped IDX files; by default Debian's dataset-fashion-mnist",
    )


def main(args):
    torch.set_num_threads(1)
    outcomes = []
    for setting in suites(args.fashion_mnist)[args.suite]:
        if setting.data != "digits" and not Path(setting.data).is_dir():
            print(f"Left out, for want of --fashion-mnist: {setting}")
            continue
        print(setting)
        for name, make in (HEALTHY | SICK).items():
            if args.only in name:
                outcomes.append(judge(make(setting)))
                print(line(name, outcomes[-1]), flush=True)
    summarise(outcomes)


def line(name, outcome):
    verdict = "unconfirmed" if not outcome.confirmed else "right" if outcome.correct else "WRONG"
    said = ", ".join(f"{each.code}({each.where})@{each.iteration}" for each in outcome.findings)
    return f"  {verdict:12}{name:50} {said}"


def summarise(outcomes):
    sick = [each for each in outcomes if each.confirmed and each.code]
    print("\n| code | caught | median delay |\n|---|---|---|")
    for code in dict.fromkeys(each.code for each in sick):
        runs = [each for each in sick if each.code == code]
        delays = [each.delay for each in runs if each.correct]
        delay = f"{median(delays):.0f}" if delays else ""
        print(f"| `{code}` | {len(delays)} of {len(runs)} | {delay} |")
    healthy = [each for each in outcomes if each.confirmed and not each.code]
    left_out = [each for each in outcomes if not each.confirmed]
    print(f"\nFaults caught: {sum(each.correct for each in sick)} of {len(sick)}")
    print(f"Healthy runs with a finding: {sum(not e.correct for e in healthy)} of {len(healthy)}")
    for label, runs in (
        ("sick", [each for each in left_out if each.code]),
        ("healthy", [each for each in left_out if not each.code]),
    ):
        with_findings = sum(bool(each.findings) for each in runs)
        print(f"Meant to be {label}, but unconfirmed: {len(runs)} ({with_findings} with a finding)")


if __name__ == "__main__":
    main()
