"""The sizes that a product is planned for."""

from collections.abc import Sequence

from tir.ir import Expr, ops
from tir.transforms.autoschedule.workspace import Workspace

NEVER_SPLIT = 256  # A k up to this.

# What expected sizes are rounded up to. Each bound costs a build, so only short sides have more than one to a doubling.
_BATCHES = tuple(1 << shift for shift in range(63))
_SIDES = (16, 32, 48, 64, 96, *_BATCHES[7:])
# A k that is split is more than half its bound, which leaves the tensor cores no empty part.
_DEPTHS = _BATCHES[_BATCHES.index(NEVER_SPLIT) :]


def bounds_of(sizes: Sequence[Expr], work: Workspace) -> tuple[int, int, int, int] | None:
    """m, n, k and the batch, if known. A size that is only expected is rounded up, so those near it share its plan."""
    if not all(map(work.sizes.is_known, sizes)):
        return None

    def bound(size: Expr, steps: tuple[int, ...]) -> int:
        constant = ops.constant_value(size)
        return (work.sizes.round_up(size, steps, ()) if constant is None else constant) or 1

    m, n, k, batch = map(bound, sizes, (_SIDES, _SIDES, _DEPTHS, _BATCHES))
    return m, n, k, batch
