"""SIMT execution of bytecode, which is a flat list of commands.

Threads with the same program counter (pc) run together. The group with the lowest pc always goes first, so threads
that diverge at a branch reconverge after it, and a block stays in lock-step from one statement to the next.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tir.errors import Span, TirError
from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import is_any, varies
from tir.interpreter.threads import Stall, Threads
from tir.ir.target import WARP_SIZE

Mask: TypeAlias = np.ndarray[Any, Any]

# A loop that polls memory gives way to other blocks at once, and to the rest of its own after this many rounds.
_PATIENCE = 64


class Label:
    pc = -1


class Do(NamedTuple):
    action: Callable[[Threads], object]


class Branch(NamedTuple):
    """Go to `target`, or with a condition, go there unless it holds."""

    target: Label
    condition: Callable[[Threads], Any] | None = None
    is_polling: bool = False  # It closes a loop that may be waiting for another thread.


class Barrier(NamedTuple):
    """Wait for all threads of the block."""


class Converge(NamedTuple):
    """Wait for all threads of the warp or the warpgroup."""

    size: int
    name: str  # Of the instruction that needs them.


class Sleep(NamedTuple):
    """Stay here while `Threads.is_asleep` says so."""


Command: TypeAlias = Do | Branch | Barrier | Converge | Sleep


class Bytecode(NamedTuple):
    commands: Sequence[Command]
    spans: Sequence[Span | None]


class Scheduler:
    def __init__(self, code: Bytecode, threads: Threads) -> None:
        self._code, self._threads = code, threads
        self._ready: dict[int, Mask] = {}
        self._waiting: dict[int, Mask] = {}  # At a barrier.
        self._blocked: dict[int, Mask] = {}  # At a `Converge` or a `Sleep`.
        self._polling: dict[int, Mask] = {}
        self._rounds = self._idle_rounds = 0
        self._changes_seen = -1
        self._ready[0] = threads.mask
        self._has_all_threads = threads.active is None

    def run(self) -> None:
        if not self.advance():
            raise self.deadlock()

    def advance(self) -> bool:
        """Run to the end, or return False once the threads only wait for something from outside."""
        threads = self._threads
        outer = threads.active, threads.selection, threads.others_at
        self._idle_rounds = 0
        while (group := self._next_group()) is not None:
            self._run_group(*group)
        threads.active, threads.selection, threads.others_at = outer
        return not self._polling

    @property
    def changes(self) -> int:
        return self._threads.changes

    def _next_group(self) -> tuple[int, Mask] | None:
        if self._waiting:
            self._release_barriers()
        if self._blocked:
            self._unblock()
        for held in self._holds():
            for pc in sorted(self._ready):
                mask = self._ready.pop(pc)
                if held is None:
                    return pc, mask
                _add(self._ready, pc, mask & held)
                if (free := mask & ~held).any():
                    return pc, free
        if self._polling:
            return self._poll_again()
        if self._blocked:
            raise self._stall()
        for pc, mask in self._waiting.items():
            raise self._divergence(pc, mask)
        return None

    def _holds(self) -> Iterator[Mask | None]:
        """Who is not to run, most first. Threads stay in lock-step with sleeping ones for as long as others can run."""
        threads, held = self._threads, self._held_by_pollers()
        if self._blocked and threads.is_asleep.any():
            for near in (threads.same_block, threads.same_warp)[threads.races is not None :]:
                yield near(threads.is_asleep) if held is None else near(threads.is_asleep) | held
        yield held

    def _staying(self, wait: Command, mask: Mask) -> Mask:
        threads = self._threads
        stays = threads.count_in_unit(mask, wait.size) < wait.size if isinstance(wait, Converge) else threads.is_asleep
        staying: Mask = mask & stays
        return staying

    def _unblock(self) -> None:
        for pc in list(self._blocked):
            mask = self._blocked.pop(pc)
            staying = self._staying(self._code.commands[pc], mask)
            _add(self._blocked, pc, staying)
            _add(self._ready, pc + 1, mask & ~staying)

    def _stall(self) -> TirError:
        """The error for the wait that is most likely to be the cause, with the next most likely beside it."""
        found = [(*self._why_blocked(pc, mask), self._code.spans[pc]) for pc, mask in self._blocked.items()]
        (stall, where, span), *others = sorted(found, key=lambda each: -each[0].suspicion)
        label, other = (f"meanwhile,{others[0][1]}, {others[0][0].text}", others[0][2]) if others else ("", None)
        if not self._has_all_threads:
            message = "the simulator cannot wait in a called function for threads that are outside it"
            return TirError(message, span, "make the function a T.macro")
        return ThreadFault(f"deadlock{where}: {stall.text}", span, label, other, stall.hint)

    def _why_blocked(self, pc: int, mask: Mask) -> tuple[Stall, str]:
        threads, wait, thread = self._threads, self._code.commands[pc], int(mask.argmax())
        if not isinstance(wait, Converge):
            stalls = {threads.stalls[each]: each for each in np.flatnonzero(mask)[::-1].tolist()}
            stall = max(reversed(stalls), key=lambda each: each().suspicion)
            return stall(), threads.describe(stalls[stall])
        unit, count = "warp" if wait.size == WARP_SIZE else "warpgroup", threads.count_in_unit(mask, wait.size)[thread]
        text = f"T.{wait.name} needs all {wait.size} threads of a {unit}, and only {count} reach it"
        are_others_asleep = threads.count_in_unit(threads.is_asleep, wait.size)[thread] > 0
        hint = f"launch whole {unit}s, and keep the branches around it {unit}-uniform"
        return Stall(text, hint, -1 if are_others_asleep else 4), threads.describe(thread)

    def _divergence(self, pc: int, arrived: Mask) -> TirError:
        threads = self._threads
        missing = int((threads.same_block(arrived) & ~arrived & ~threads.has_left).argmax())
        present = int((arrived & (threads.block_number == threads.block_number[missing])).argmax())
        message = (
            "divergent barrier: not all threads of a block reach it. "
            f"It is reached{threads.describe(present)}, but never{threads.describe(missing)}"
        )
        elsewhere = next((self._code.spans[at] for at, mask in self._waiting.items() if mask[missing]), None)
        hint = "move it out of the branch or loop that only some threads take"
        return ThreadFault(message, self._code.spans[pc], "that thread waits at", elsewhere, hint)

    def deadlock(self) -> TirError:
        pc, mask = next(iter(self._polling.items()))
        thread = int(mask.argmax())
        message = f"deadlock: this loop spins on a value that no thread will write{self._threads.describe(thread)}"
        others = [*self._waiting.items(), *self._polling.items()]
        other, its_mask = next(((at, mask) for at, mask in others if at != pc), (None, mask))
        return ThreadFault(
            message,
            self._code.spans[pc],
            f"meanwhile, there is a wait{self._threads.describe(int(its_mask.argmax()))} at",
            None if other is None else self._code.spans[other],
            "a block can safely wait only for blocks with a lower index, since later ones may not be resident",
        )

    def _release_barriers(self) -> None:
        threads = self._threads
        for pc in list(self._waiting):
            arrived = self._waiting.pop(pc)
            is_incomplete = threads.same_block(~(arrived | threads.has_left))
            passing = arrived & ~is_incomplete
            if threads.races is not None and passing.any():
                threads.races.barrier(passing)
            _add(self._ready, pc + 1, passing)
            _add(self._waiting, pc, arrived & is_incomplete)

    def _held_by_pollers(self) -> Mask | None:
        """The threads that stay in lock-step with those that poll: their blocks, then their warps, then none."""
        if not self._polling:
            return None
        pollers = np.logical_or.reduce(list(self._polling.values()))
        impatience = max(self._idle_rounds - 1, self._rounds // _PATIENCE)
        return (self._threads.same_block, self._threads.same_warp, np.zeros_like)[min(impatience, 2)](pollers)

    def _poll_again(self) -> tuple[int, Mask] | None:
        threads = self._threads
        self._idle_rounds = self._idle_rounds + 1 if threads.changes == self._changes_seen else 0
        self._rounds, self._changes_seen = self._rounds + 1, threads.changes
        if self._idle_rounds > 4 * len(self._polling) and not self._ready:
            return None
        # Taking turns by the order of arrival lets every loop run, wherever it stands in the program.
        pc = next(iter(self._polling))
        return pc, self._polling.pop(pc)

    def _run_group(self, pc: int, mask: Mask) -> None:
        """Run until the group diverges, waits, ends, or passes another."""
        threads, commands = self._threads, self._code.commands
        threads.activate(mask)
        threads.others_at = [*self._ready, *self._waiting, *self._blocked, *self._polling]
        limit = min([other for other in self._ready if other > pc], default=len(commands))
        running = threads.count if threads.active is None else len(threads.selection)
        whole_units: list[int] = []  # The sizes of the units that the group is known to consist of.
        try:
            while pc < limit:
                current = commands[pc]
                if type(current) is Do:
                    current.action(threads)
                    pc += 1
                elif type(current) is Barrier:
                    return _add(self._waiting, pc, mask)
                elif isinstance(current, Branch):
                    if current.is_polling and not threads.is_host:
                        return _add(self._polling, current.target.pc, mask)
                    stays = current.condition is not None and current.condition(threads)
                    if varies(stays):
                        staying = threads.restricted(stays)
                        stays = np.count_nonzero(staying)
                        if 0 < stays < running:
                            _add(self._ready, current.target.pc, mask ^ staying)
                            return _add(self._ready, pc + 1, staying)
                    pc = pc + 1 if stays else current.target.pc
                elif isinstance(current, Converge) and current.size in whole_units:
                    pc += 1
                elif self._staying(current, mask).any():
                    return _add(self._blocked, pc, mask)
                else:
                    if isinstance(current, Converge):
                        whole_units.append(current.size)
                    pc += 1
        except TirError as error:
            error.span = error.span or self._code.spans[pc]
            raise
        if not self._polling:
            self._rounds = 0
        return _add(self._ready, pc, mask) if pc < len(commands) else None


def _add(groups: dict[int, Mask], pc: int, mask: Mask) -> None:
    if is_any(mask):
        groups[pc] = groups[pc] | mask if pc in groups else mask
