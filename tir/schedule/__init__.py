"""Scheduling by hand: primitives that change how a function computes its results, and never what they are."""

from tir.errors import ScheduleError
from tir.schedule.state import BlockRV, LoopRV
from tir.schedule.index_map import IndexMap
from tir.schedule.schedule import Schedule
from tir.schedule.trace import Instruction, InstructionKind, Trace
from tir.tvm_intrinsics.registry import TensorIntrin

__all__ = [
    "BlockRV", "IndexMap", "Instruction", "InstructionKind", "LoopRV", "Schedule", "ScheduleError", "TensorIntrin",
    "Trace",
]  # fmt: skip
