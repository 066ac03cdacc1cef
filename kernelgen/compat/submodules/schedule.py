"""`loopy.schedule`."""

from kernelgen.compat import get_one_linearized_kernel, get_one_scheduled_kernel, linearize
from kernelgen.compat.missing import missing

generate_loop_schedules = missing("generate_loop_schedules")

__all__ = ["get_one_linearized_kernel", "get_one_scheduled_kernel", "linearize"]
