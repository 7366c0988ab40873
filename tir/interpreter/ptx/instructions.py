"""The table of the intrinsics that stand for a GPU's own instructions, and what their meanings have in common.

A meaning is a function of the running threads, the call's site, and the operands. An address comes as a `Location`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tir.interpreter import access
from tir.interpreter.expressions import ExpressionCompiler, Thunk
from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import CodeSite, Location, Memory, Numbers, is_any, varies
from tir.interpreter.threads import Threads
from tir.ir import AddressOf, Call, Expr
from tir.ir.meaning import Value

WARPGROUP_SIZE = 128

Meaning = TypeVar("Meaning", bound=Callable[..., Any])


class InstructionRecord(NamedTuple):
    meaning: Callable[..., Any]
    together: int  # It waits for all of a warp or a warpgroup, if this is its size.
    may_sleep: bool  # It may call `Threads.sleep`.
    needs_clocks: bool  # It uses `Threads.clocks`, which are kept only for such kernels.


INSTRUCTIONS: dict[str, InstructionRecord] = {}


def instruction(
    name: str, together: int = 1, may_sleep: bool = False, needs_clocks: bool = False
) -> Callable[[Meaning], Meaning]:
    """Register a meaning. `tir.interpreter.intrinsics` imports the modules that do so."""

    def register(meaning: Meaning) -> Meaning:
        INSTRUCTIONS[name] = InstructionRecord(meaning, together, may_sleep, needs_clocks)
        return meaning

    return register


def compile_instruction(compiler: ExpressionCompiler, call: Call) -> Thunk:
    meaning, site = INSTRUCTIONS[call.op.name].meaning, CodeSite(call.span or compiler.span)
    operands = [_operand(compiler, arg) for arg in call.args]
    return lambda threads: meaning(threads, site, *[operand(threads) for operand in operands])


def _operand(compiler: ExpressionCompiler, arg: Expr) -> Thunk:
    if not isinstance(arg, AddressOf):
        return compiler.compile(arg)
    locations = compiler.locations(arg)
    return lambda threads: locations(threads)[0]


def running(threads: Threads) -> Numbers:
    numbers: Numbers = threads.number if threads.active is None else threads.selection
    return numbers


def units(threads: Threads, size: int) -> Numbers:
    """A row with the threads of each running warp or warpgroup, in an instruction that they run together."""
    return running(threads).reshape(-1, size)


def uniform_operand(threads: Threads, site: CodeSite, units: Numbers, value: Value, role: str) -> Numbers:
    """For each unit, an operand that all its threads must give alike."""
    if not varies(value):
        return np.full(len(units), value)
    given: Numbers = value[units]
    if is_any(differs := given != given[:, :1]):
        unit, lane = np.argwhere(differs)[0]
        one, other = threads.describe(int(units[unit, 0])), threads.describe(int(units[unit, lane]))
        raise ThreadFault(
            f"{role} must be uniform across these {units.shape[1]} threads, but differs{one} and{other}", site.span
        )
    return given[:, 0]


def checked_operand(threads: Threads, location: Location, size: Value, alignment: int = 1) -> Memory:
    """The memory of an operand of `size` bytes from `location` on, which is checked to be aligned and in its buffer."""
    assert location.pointer.memory is not None and location.view is not None
    memory, view = threads.own(location.pointer.memory), location.view
    access.check_bounds(threads, location, memory)
    length = sum((extent - 1) * stride for extent, stride in zip(view.shape, view.strides, strict=True))
    end = location.pointer.offset + size
    if threads.any(is_long := (end > view.start.offset + length + view.buffer.dtype.bytes) | (end > memory.size)):
        problem = f"starts an operand of {np.max(size)} bytes, which runs out of bounds"
        raise access.fault(threads, location, is_long, problem, shows_shape=True)
    is_misaligned = np.True_ if memory.alignment < alignment else location.pointer.offset & alignment - 1 != 0
    if threads.any(is_misaligned):
        hint = f"declare the buffer with align={max(alignment, 128)}" if memory.alignment < alignment else None
        problem = f"is misaligned: it is not guaranteed to be aligned to {alignment} bytes"
        raise access.fault(threads, location, is_misaligned, problem, hint=hint)
    return memory
