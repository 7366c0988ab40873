"""setmaxnreg, which moves registers between the warpgroups of a block."""

import functools

import numpy as np

from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import CodeSite, Numbers
from tir.interpreter.ptx.instructions import WARPGROUP_SIZE, instruction, units
from tir.interpreter.threads import InstructionState, Stall, Threads
from tir.ir.meaning import Value

_REGISTER_FILE, _MAX_REGISTERS = 1 << 16, 256


class _RegisterFile(InstructionState):
    """A kernel starts with as many registers for each thread as its launch bounds allow."""

    def __init__(self, threads: Threads) -> None:
        super().__init__(threads)
        self._initial = min(_REGISTER_FILE // (threads.per_block * threads.blocks_per_sm) // 8 * 8, _MAX_REGISTERS)
        self.owned = np.full(threads.count, self._initial)
        self.requests: list[tuple[Numbers, int]] = []

    def _spare(self, group: Numbers) -> int:
        block = self.threads.of_block(self.threads.block_number[group[0]])
        return int((self._initial - self.owned[block]).sum()) // len(group)

    def stall(self, group: Numbers, count: int) -> Stall:
        text = f"a warpgroup requests {count} registers, but can get only {self.owned[group[0]] + self._spare(group)}"
        total = self._initial * self.threads.per_block // WARPGROUP_SIZE
        return Stall(text, f"each starts with {self._initial}, so their counts may add up to {total}", suspicion=3)

    def grant(self) -> None:
        requests, self.requests = self.requests, []
        for group, count in requests:
            if count - self.owned[group[0]] <= self._spare(group):
                self.owned[group] = count
                self.threads.wake(group)
            else:
                self.requests.append((group, count))


@instruction("setmaxnreg", WARPGROUP_SIZE, may_sleep=True)
def _set_registers(threads: Threads, site: CodeSite, direction: str, count: Value) -> None:
    registers = threads.state(_RegisterFile)
    for group in units(threads, WARPGROUP_SIZE):
        owned = registers.owned[group[0]]
        if count < owned if direction == "inc" else count > owned:
            message = f'T.setmaxnreg cannot "{direction}" from {owned} registers to {count}{threads.describe(group[0])}'
            raise ThreadFault(message, site.span)
        if direction == "dec":
            registers.owned[group] = count
        else:
            registers.requests.append((group, int(count)))
            threads.sleep(group, functools.partial(registers.stall, group, int(count)))
    registers.grant()
