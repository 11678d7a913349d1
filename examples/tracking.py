"""Where the examples log: to TensorBoard, and with `--wandb` to Weights & Biases too."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ignite_tb_ext import TensorBoardSink, WandbSink


@contextmanager
def open_sinks(log_dir, wandb=False):
    """Yields the list of sinks for `log_dir`, and closes them. Every rank may call it."""
    with ExitStack() as stack:
        sinks = [stack.enter_context(TensorBoardSink(log_dir))]
        if wandb:
            if int(os.environ.get("RANK", 0)) == 0:  # the other ranks log nothing
                stack.enter_context(start_wandb(Path(log_dir)))
            sinks.append(stack.enter_context(WandbSink()))
        yield sinks


def start_wandb(log_dir):
    """A W&B run in `log_dir`. It needs no account: without a login, it is offline."""
    import wandb

    mode = os.environ.get("WANDB_MODE")
    reason = f"WANDB_MODE is {mode}"
    if mode is None and not wandb.login(prompt=False, verify=False):
        mode, reason = "offline", "you are not logged in"
    run = wandb.init(project="ignite_tb_ext", name=log_dir.name, dir=log_dir, mode=mode)
    if run.offline:
        print(f"W&B is offline, since {reason}. To upload: wandb sync {Path(run.dir).parent}")
    return run
