"""How long saving ResNet-50 with Adam holds training up.

python benchmarks/checkpoints.py
"""

import argparse
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed.checkpoint as distributed_checkpoint
import torchvision
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

import ignite_tb_ext as tb
from speed import going_on
from timing import Rival, in_turn, ratio, show, wait_for_device


def auto_resume(folder: Path, parts: dict, *, warm: bool, **options: int) -> Rival:
    """The time between two iterations that have a checkpoint between them."""

    def save() -> float:
        stamps: list[float] = []

        def step(engine: Engine, batch: None) -> None:
            stamps.append(wait_for_device())
            if engine.state.iteration == 3 + 2 * warm:
                raise InterruptedError  # a run that ends would save once more
            if engine.state.iteration == 3:
                while not any(
                    Path(run).glob("*.pt")
                ):  # the first write, as training would outlast it
                    time.sleep(0.05)

        with tempfile.TemporaryDirectory(dir=folder) as run:
            engine = Engine(step)
            engine.logger.disabled = True
            tb.StepEventsAdapter(*parts.values()).attach(engine)
            tb.AutoResume(run, every=2, **options).attach(engine)
            began = time.perf_counter()
            with suppress(InterruptedError):
                engine.run([None] * 9)
        return began + stamps[-1] - stamps[-2]

    return save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "torch.distributed is disabled|.*has not stepped")
    model = torchvision.models.resnet50().to(torch.accelerator.current_accelerator(True) or "cpu")
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    parts = {"model": model, "optimizer": optimizer}
    state = [
        *model.state_dict().values(),
        *(t for s in optimizer.state.values() for t in s.values()),
    ]
    room = [torch.zeros_like(tensor, device="cpu") for tensor in state]

    def one_copy() -> None:
        for target, tensor in zip(room, state, strict=True):
            target.copy_(tensor)

    def async_save() -> float:
        with tempfile.TemporaryDirectory(dir=folder) as place:
            saved = {name: part.state_dict() for name, part in parts.items()}
            written = distributed_checkpoint.async_save(saved, checkpoint_id=place)
            free_at = time.perf_counter()
            written.result()
        return free_at

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        peer = Engine(lambda *_: None)
        peer.add_event_handler(Events.COMPLETED, Checkpoint(parts, folder / "ignite"))
        rivals = {
            "one copy": one_copy,
            "AutoResume": auto_resume(folder, parts, warm=True),
            "AutoResume, the first of a run": auto_resume(folder, parts, warm=False),
            "AutoResume, above its bound": auto_resume(
                folder, parts, warm=False, max_background_bytes=0
            ),
            "Ignite's Checkpoint": going_on(peer, [None]),
            "async_save": async_save,
        }
        show(results := in_turn(rivals, rounds))
    print(f"\n{sum(tensor.nbytes for tensor in state) >> 20} MiB. Held up, in copies:")
    for rival in list(rivals)[1:]:
        print(f"  {rival:38} {ratio(results[rival], results['one copy'], 'held')}")


if __name__ == "__main__":
    main()
