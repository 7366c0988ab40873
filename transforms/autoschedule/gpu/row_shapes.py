"""Rows that are to be reduced, and a plan for how the threads of a block share them out."""

from typing import NamedTuple

from tir.transforms.autoschedule.gpu.machine import REGISTER_BYTES, VECTOR_BYTES
from tir.ir import Expr
from tir.transforms.autoschedule.code import long


class Rows(NamedTuple):
    """What a plan depends on."""

    number: Expr
    length: Expr
    lanes: int
    loads: int  # For each element, broadcast operands aside.
    read_bytes: int  # Of those loads.
    kept_bytes: int  # Those of them that a later pass over the row needs again.
    broadcast_loads: int  # Only those that vary along a row.
    totals: int  # The results of all reductions.
    is_costly: bool  # Each element goes through a function such as exp.

    @property
    def is_narrow(self) -> bool:
        return self.lanes * self.read_bytes < VECTOR_BYTES

    @property
    def has_wide_elements(self) -> bool:
        """Narrower ones take more instructions for each byte, and a kernel then runs short of those first."""
        return self.read_bytes >= self.loads * REGISTER_BYTES


class Plan(NamedTuple):
    """`threads` share a row, and each takes `items` runs of it at a time. A block has `groups` such teams."""

    threads: Expr | int
    items: int
    groups: Expr | int = 1
    row_items: int = 1  # The rows, or runs of neighbouring rows, that one team works on at once.
    lanes: int = 1
    is_outer: bool = False  # Neighbours in memory are in different rows, and so are the lanes of a run.
    is_streamed: bool = False  # The row may be longer than the team holds at once.
    keeps_in_shared: bool = False
    is_staged: bool = False  # The block copies all of its rows through shared memory.
    is_within_warp: bool = False  # The threads are a symbolic power of two. Other symbolic ones are whole warps.
    splits: Expr | None = None  # The number of blocks that share a row.

    @property
    def rows_per_block(self) -> Expr | int:
        return self.groups * self.row_items * (self.lanes if self.is_outer else 1)

    @property
    def stores_last(self) -> bool:
        """Where a thread has a whole row, each store fills part of a sector, and the rest must follow at once."""
        has_whole_row = isinstance(self.threads, int) and self.threads == 1
        return has_whole_row and not (self.is_streamed or self.is_outer or self.is_staged)

    @property
    def span(self) -> Expr:
        """The elements of a row that a team holds at once."""
        return long(self.threads) * (self.items * (1 if self.is_outer else self.lanes))
