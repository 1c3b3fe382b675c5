"""A kernel with the choices of how to run it."""

from tracetune.schedules.primitives.padding import PaddingPrimitives
from tracetune.schedules.primitives.reductions import ReductionPrimitives
from tracetune.schedules.primitives.sampling import SamplingPrimitives
from tracetune.schedules.primitives.storage import StoragePrimitives
from tracetune.schedules.primitives.tensorize import TensorizePrimitives


class Schedule(
    TensorizePrimitives, SamplingPrimitives, StoragePrimitives, PaddingPrimitives, ReductionPrimitives
):
    """Every primitive is a method. One that is refused raises `ScheduleError` and changes nothing."""

    def __str__(self) -> str:
        from tracetune.schedules.lower import lower

        return str(lower(self))
