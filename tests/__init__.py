import torch

# FSDP2 runs on the CPU only where the CPU's stand-in for a stream has these, and torch 2.6 lacks
# them. Every process that a test starts imports this package.
if not hasattr(torch.cpu.Stream, "record_event"):
    torch.cpu.Stream.record_event = lambda self, event=None: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda self, event: None
