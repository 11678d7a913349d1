import pytest
import torch

# Every process that a test starts imports this package.
HAS_FSDP_ON_CPU = hasattr(torch.cpu.Stream, "record_event")
NO_FSDP = "this torch runs FSDP2 only on a GPU"
needs_fsdp = pytest.mark.skipif(not HAS_FSDP_ON_CPU, reason=NO_FSDP)
if not HAS_FSDP_ON_CPU:
    torch.cpu.Stream.record_event = lambda *_: pytest.skip(NO_FSDP)
