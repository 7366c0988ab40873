"""What the runtime needs of the place where a module's kernels run."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tir.runtime.arguments import CPU, Array


class Session(NamedTuple):
    """What one call runs with."""

    device: int  # Where its arrays must be.
    table: "ctypes.Array[ctypes.c_uint64] | None" = None
    stream: int = 0

    @property
    def table_address(self) -> int:
        return 0 if self.table is None else ctypes.addressof(self.table)


class Device:
    """The CPU, which has no kernels. The GPU and the simulator derive from this."""

    is_gpu = False
    has_native_path = True

    def other_arch(self, arrays: Sequence[Array]) -> str | None:
        """The architecture of the GPU that a call would run on, if the code was built for another."""
        return None

    @contextmanager
    def session(self, arrays: Sequence[Array]) -> Iterator[Session]:
        yield Session(CPU)

    def explain(self, code: int) -> str:
        """What an error code from the device table means."""
        return f"error {code}"
