"""A cluster as a grid of blocks, in which each row has one operand's tile in common, and each column the other's."""

from typing import NamedTuple

from tir.ir import Expr, ops, ptx


class Sharers(NamedTuple):
    """The blocks that have a tile in common."""

    place: Expr | int  # This block's among them.
    ranks: Expr | int  # A bit for each, as `T.tma_load` takes them, or 0 for a block alone.


class Cluster(NamedTuple):
    """The ranks run down the columns."""

    tall: int
    wide: int

    @property
    def size(self) -> int:
        return self.tall * self.wide

    @property
    def count_in_line(self) -> int:
        """The number of blocks in one's row or column, itself included."""
        return self.tall + self.wide - 1

    @property
    def is_one_line(self) -> bool:
        return self.tall == 1 or self.wide == 1

    def own_place(self) -> tuple[Expr | int, Expr | int]:
        """The row and column of the running block."""
        rank = ops.call(ptx.CLUSTER_RANK)
        if self.is_one_line:
            return rank if self.tall > 1 else 0, rank if self.wide > 1 else 0
        return rank % self.tall, rank // self.tall

    def own_row(self) -> Sharers:
        row, column = self.own_place()
        first_row = sum(1 << each * self.tall for each in range(self.wide))
        return Sharers(column, first_row << row if self.wide > 1 else 0)

    def own_column(self) -> Sharers:
        row, column = self.own_place()
        first_column = (1 << self.tall) - 1
        return Sharers(row, first_column << column * self.tall if self.tall > 1 else 0)

    def is_in_line(self, rank: Expr) -> Expr:
        """Whether there is a block of this rank in the running block's row or column."""
        if self.is_one_line:
            return rank < self.size
        row, column = self.own_place()
        return ops.logical_and(rank < self.size, ops.logical_or(rank % self.tall == row, rank // self.tall == column))
