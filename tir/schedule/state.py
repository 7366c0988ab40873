"""The functions of a schedule as they stand, and the meaning of the arguments that refer to their parts."""

import copy
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tir.analysis import verify_well_formed
from tir.analysis.calls import callees
from tir.errors import ScheduleError, did_you_mean
from tir.extern.sources import sources_of
from tir.ir import Block, Buffer, For, IRModule, PrimFunc, Stmt, rewrite, seq
from tir.ir.function import CUDA_SOURCES, UNFINISHED, as_module
from tir.schedule.coverage import coverage
from tir.schedule.presentation import as_scheduled, as_shown
from tir.schedule.rewriting import with_regions
from tir.schedule.scheduled_func import BlockName, Refusal, ScheduledFunc, key_of
from tir.schedule.tensorize import Tensorized, match, require_own_threads, why_orders_differ, with_implementation
from tir.schedule.verify_threads import why_unfinished

N = TypeVar("N", PrimFunc, Stmt)


@dataclass(frozen=True)
class Handle:
    function: str = ""
    key: object = field(default_factory=object)
    name: str = ""

    def __hash__(self) -> int:
        return id(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self.key is other.key and self.function == other.function

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class LoopRV(Handle):
    pass


class BlockRV(Handle):
    pass


@dataclass(frozen=True)
class StmtSRef:
    """A loop or a block as it stands, and the one around it."""

    stmt: For | Block
    parent: "StmtSRef | None"


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ScheduleError(f"{what} must be an integer, not {value!r}") from None


def _is_rooted(func: PrimFunc) -> bool:
    match func.body.stmts:
        case (Block(axes=(), predicate=None, init=None),):
            return True
    return False


def _renamed(func: PrimFunc, name: Callable[[Block], str]) -> PrimFunc:
    return rewrite(func, {Block: lambda block: block.copy(name=name(block))})


def _begin(func: PrimFunc) -> ScheduledFunc:
    """Give each block its identity, and find out what it covers while its loops are still as they were written."""
    body = func.body if _is_rooted(func) else seq(Block("root", (), None, (), (), (), None, func.body))
    func = func.without_attr(UNFINISHED).replace(body=body)
    plain = ScheduledFunc(_renamed(func, lambda block: BlockName(block.name)))
    found = {key_of(block): coverage(plain, block) for block in plain.blocks()}
    return as_scheduled(ScheduledFunc(_renamed(plain.func, lambda block: BlockName(block.name, found[key_of(block)]))))


def _implemented(stmt: N, tensorized: Mapping[object, Tensorized]) -> N:
    def implemented(block: Block) -> Stmt:
        return with_implementation(block, found) if (found := tensorized.get(key_of(block))) else block

    return rewrite(stmt, {Block: implemented}) if tensorized else stmt


def _finish(program: ScheduledFunc, tensorized: Mapping[object, Tensorized]) -> PrimFunc:
    func = _renamed(_implemented(as_shown(program), tensorized), lambda block: str(block.name))
    if sources := sources_of([func, *(found.intrinsic.impl for found in tensorized.values())]):
        func = func.with_attr(CUDA_SOURCES, sources)
    reason = why_unfinished(program) or why_orders_differ(program, tensorized)
    return func if reason is None else func.with_attr(UNFINISHED, reason)


class ModuleState:
    def __init__(self, program: PrimFunc | IRModule, verifies: bool) -> None:
        verify_well_formed(as_module(program))
        self.original = IRModule.from_expr(program) if isinstance(program, PrimFunc) else program
        self._verifies = verifies
        self._programs: dict[str, ScheduledFunc] = {}  # Those that have been looked at.
        self._changed: dict[str, PrimFunc | None] = {}  # With what each looks like outside, once that is asked.
        self._tensorized: dict[str, dict[object, Tensorized]] = {}  # By function, and by the key of the block.
        self.removed: dict[int, object] = {}  # What `remove_rv` has been given, by `id`, since handles can be equal.
        self.current = next(iter(self.original)) if len(self.original) == 1 else None

    def copy(self) -> "ModuleState":
        other = copy.copy(self)
        vars(other).update({name: dict(value) for name, value in vars(self).items() if type(value) is dict})
        return other

    def module(self) -> IRModule:
        functions = dict(self.original)
        for name, func in self._changed.items():
            functions[name] = self._changed[name] = func or _finish(self._programs[name], self._tensorized[name])
        return IRModule(functions, self.original.attrs)

    def function(self, name: str | None) -> str:
        """The function of this name, or the one that is being worked on."""
        if name is None:
            if self.current is None and "main" not in self.original:
                if not self.original:
                    raise ScheduleError("the module has no functions")
                raise ScheduleError("the module has several functions", hint="choose one with sch.work_on(name)")
            return self.current or "main"
        if isinstance(name, str) and name in self.original:
            return name
        if name == "main" and len(self.original) == 1:
            return next(iter(self.original))
        hint = f"it has {', '.join(self.original) or 'none'}"
        raise ScheduleError(f"the module has no function `{name}`", hint=hint)

    def callers(self, function: str) -> list[str]:
        return [name for name, func in self.original.items() if function in callees(func)]

    def program(self, function: str) -> ScheduledFunc:
        if function not in self._programs:
            self._programs[function] = _begin(self.original[function])
        return self._programs[function]

    def commit(self, function: str, program: ScheduledFunc, added: Tensorized | None = None) -> None:
        """Go on with `program`, if each block that has been tensorized still does what its intrinsic does."""
        earlier = {**self._tensorized.get(function, {}), **({key_of(added.block): added} if added else {})}
        tensorized = {}
        for key, found in earlier.items():
            verb = "tensorize" if found is added else "keep"
            refuse = Refusal(f"{verb} `{found.block.name}` with {found.name}", found.block)
            if key not in program.paths:
                refuse("the block would be gone")
            if (block := program.block(found.block)) is not found.block:
                found = match(program, block, found.name, found.intrinsic, refuse)
            require_own_threads(program, found, refuse)
            tensorized[key] = found
        if self._verifies:
            func = _implemented(program.func, tensorized)
            verify_well_formed(self.original.with_functions([*{**self.original, function: func}.values()]))
        self._programs[function], self._changed[function], self._tensorized[function] = program, None, tensorized

    def commit_block(self, function: str, program: ScheduledFunc, new: Block) -> BlockRV:
        self.commit(function, program)
        return block_handle(function, new)

    def commit_loop(self, function: str, program: ScheduledFunc, new: For) -> LoopRV:
        self.commit(function, program)
        return loop_handle(function, new)

    def shown(self, function: str, stmt: For | Block) -> For | Block:
        """A statement as it is in `module()`."""
        result = _implemented(stmt, self._tensorized.get(function, {}))
        assert isinstance(result, For | Block)
        return result

    def is_replaced(self, function: str, stmt: For | Block) -> bool:
        """Whether it is among the loops that an intrinsic stands in for."""
        path = self._programs[function].path(stmt)
        return any(each in path for found in self._tensorized.get(function, {}).values() for each in found.block.body)

    def named(self, name: str, function: str | None) -> BlockRV:
        function = self.function(function)
        blocks = [block for block in self.program(function).blocks() if not self.is_replaced(function, block)]
        match [block for block in blocks if block.name == name]:
            case [block]:
                return block_handle(function, block)
            case []:
                names = [str(block.name) for block in blocks]
                hint = did_you_mean(str(name), names) or f"its blocks are {', '.join(names)}"
                raise ScheduleError(f"`{function}` has no block `{name}`", hint=hint)
            case several:
                hint = "reach them with get_child_blocks, get_producers or get_consumers"
                raise ScheduleError(f"`{function}` has {len(several)} blocks called `{name}`", several[1], hint)

    def find(self, handle: Any) -> tuple[str, ScheduledFunc, For | Block]:
        """What a handle, or the name of a block, stands for now."""
        if isinstance(handle, str):
            handle = self.named(handle, None)
        if not isinstance(handle, Handle):
            hint = "get one from get_block or get_loops; a list of loops is passed with a * before it"
            message = f"expected a block or a loop of the schedule, but got a {type(handle).__name__}"
            raise ScheduleError(message, hint=hint)
        program = self._programs.get(handle.function)
        if program is None or handle.key not in program.paths or id(handle) in self.removed:
            hint = "an earlier primitive has replaced or removed it, or it belongs to another schedule"
            raise ScheduleError(f"`{handle.name}` is not in the program any more", hint=hint)
        stmt = program.paths[handle.key][-1]
        assert isinstance(stmt, For | Block)
        if self.is_replaced(handle.function, stmt):
            raise ScheduleError(f"`{handle.name}` has been replaced by an intrinsic", stmt, "tensorize last")
        return handle.function, program, stmt

    def block(self, handle: Any, beside: str | None = None) -> tuple[str, ScheduledFunc, Block]:
        function, program, stmt = self.find(self.named(handle, beside) if isinstance(handle, str) else handle)
        if not isinstance(stmt, Block):
            raise ScheduleError(f"expected a block, but `{stmt.var}` is a loop", stmt)
        _require_same(function, beside, stmt)
        return function, program, stmt

    def loop(self, handle: Any, beside: str | None = None) -> tuple[str, ScheduledFunc, For]:
        function, program, stmt = self.find(handle)
        if not isinstance(stmt, For):
            raise ScheduleError(f"expected a loop, but `{stmt.name}` is a block", stmt, "get its loops with get_loops")
        _require_same(function, beside, stmt)
        return function, program, stmt


def _require_same(function: str, other: str | None, at: For | Block) -> None:
    if other not in (None, function):
        raise ScheduleError(f"one primitive cannot work on both `{other}` and `{function}`", at)


def loop_handle(function: str, loop: For) -> LoopRV:
    return LoopRV(function, loop.var, loop.var.name)


def block_handle(function: str, block: Block) -> BlockRV:
    return BlockRV(function, key_of(block), str(block.name))


def buffer_of(block: Block, side: str | None, which: Any) -> Buffer:
    """One of the buffers that a block will "read" or "write": by its place in that list, by name, or itself."""
    if side not in ("read", "write", None):
        raise ScheduleError(f'a buffer is named by ("read", index) or ("write", index), not {side!r}')
    actual = with_regions(block)
    regions = {"read": (*block.reads, *actual.reads), "write": (*block.writes, *actual.writes)}
    buffers = list(dict.fromkeys(region.buffer for key in regions if side in (key, None) for region in regions[key]))
    if isinstance(which, str | Buffer):
        found = [buffer for buffer in buffers if buffer is which or (isinstance(which, str) and buffer.name == which)]
    else:
        found = [buffer for at, buffer in enumerate(buffers) if at == integer(which, "the index of a buffer")]
    if len(found) != 1:
        listed = ", ".join(f"{at}: {buffer.name}" for at, buffer in enumerate(buffers)) or "none"
        label = which.name if isinstance(which, Buffer) else which
        message = f"`{block.name}` {side or 'use'}s {'more than one' if found else 'no'} buffer `{label}`"
        raise ScheduleError(message, block, f"its buffers are {listed}")
    return found[0]
