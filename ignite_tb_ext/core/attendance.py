"""A handler's standing with its counterparts on the other ranks."""

from contextlib import AbstractContextManager, nullcontext

from ignite.engine import Engine

from ignite_tb_ext._torch.distributed import Group, world_size
from ignite_tb_ext._torch.lockstep import Attendance
from ignite_tb_ext.core.attachments import attachments


def attendance_of(handler: object) -> Attendance:
    """With several ranks only. The first call tells the others that this rank has the handler."""
    if "_attendance" not in vars(handler):
        cadence = getattr(handler, "every", None)
        vars(handler)["_attendance"] = Attendance(type(handler).__name__, cadence)
    attendance: Attendance = vars(handler)["_attendance"]
    return attendance


def attending(handler: object, step: int) -> AbstractContextManager[None]:
    """Inside, each of this library's collectives is made by all of its ranks or by none."""
    return attendance_of(handler).at(step) if world_size() > 1 else nullcontext()


def require_on_all(handler: object, engine: Engine, ranks: Group) -> None:
    """Raise unless all of these ranks have the handler."""
    for axis in ranks.axes:
        attendance_of(handler).require(axis, at_start=attachments(engine).starting)


def while_rank_zero_works(handler: object) -> AbstractContextManager[None]:
    """For work on rank 0 that may outlast the timeout of the other ranks' next collective."""
    return attendance_of(handler).while_rank_zero_works() if world_size() > 1 else nullcontext()
