"""Operations on tiles that script lacks, written as parallel loops, and those that take more keywords here."""

from collections.abc import Callable
from typing import Any

from tir.errors import TirError
from tir.ir import AddressOf, Buffer, BufferRegion, Evaluate, Expr, ForKind, Stmt, indexing, ops, tiles
from tir.script import namespace as T
from tir.script.language.tiles import axis_of, emit_tile_op, paired


def reduce(
    buffer: Any, out: Any, reduce_type: str, dim: Any = -1, clear: bool = True, batch: int = 1,
    nan_propagate: bool = False,
) -> None:  # fmt: skip
    if nan_propagate and reduce_type == "absmax":
        raise TirError("an absmax cannot propagate NaN", hint="take the magnitudes first, and then their max")
    if nan_propagate and reduce_type in ("max", "min") and getattr(out, "buffer", out).dtype.is_float:
        reduce_type += "imum"
    T.reduce(buffer, out, reduce_type, dim, clear)


def _reduction(op: str) -> Callable[..., None]:
    def apply(
        buffer: Any, out: Any, dim: Any = -1, clear: Any = True, batch: int = 1, nan_propagate: bool = False
    ) -> None:
        reduce(buffer, out, op, dim, clear, batch, nan_propagate)

    return apply


reduce_sum, reduce_max, reduce_min, reduce_absmax = map(_reduction, ("sum", "max", "min", "absmax"))
reduce_abssum, reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("abssum", "bitand", "bitor", "bitxor"))


def transpose(src: Any, dst: Any) -> None:
    """`dst[j, i] = src[i, j]`."""
    source, target = map(indexing.as_region, (src, dst))
    rows, columns = map(tiles.Gemm.shape_of, (source, target))
    source_axes, axes = map(tiles.matrix_axes, (source, target))
    if len(rows) != 2 or rows != columns[::-1]:
        raise TirError(f"T.transpose cannot turn a tile of shape {rows} into one of shape {columns}")

    def move(i: Expr, j: Expr) -> Stmt:
        return tiles.assign(tiles.element(target, (j, i), axes), tiles.element(source, (i, j), source_axes))

    emit_tile_op("transpose", tiles.loop_nest(rows, move))


def cummax(src: Any, dst: Any = None, dim: Any = 0, reverse: bool = False) -> None:
    """The inclusive prefix maxima of a tile along an axis, in place unless `dst` is given."""
    if dst is not None:
        T.copy(src, dst)
    region = paired(src, src if dst is None else dst)[1]
    axis = axis_of(indexing.as_region(src), dim)
    if axis not in (source_axes := tiles.long_axes(indexing.as_region(src))):
        return
    shape, position = tiles.extents(region), source_axes.index(axis)

    def row(*others: Expr) -> Stmt:
        def update(k: Expr) -> Stmt:
            pair = (shape[position] - 1 - at if reverse else at for at in (k, k + 1))
            before, place = (tiles.element(region, (*others[:position], at, *others[position:])) for at in pair)
            return tiles.assign(place, tiles.combine("max", before, place))

        return tiles.loop_nest([shape[position] - 1], update, ForKind.SERIAL)

    emit_tile_op("cummax", tiles.loop_nest(shape[:position] + shape[position + 1 :], row))


def update_atomically(name: str, dst: Any, value: Any) -> Any:
    """Script's atomic `name`. It is applied to each element of a tile, with a scalar or with those of another tile."""
    update = getattr(T, name)
    is_tile = isinstance(value, Buffer | BufferRegion)
    is_broadcast = isinstance(dst, Buffer) and not is_tile and ops.as_expr(value).dtype.lanes == 1
    if not (is_broadcast or (name != "atomic_add" and (is_tile or isinstance(dst, BufferRegion)))):
        return update(dst, value)
    source, target = paired(value if is_tile else dst, dst)
    tiles.Copy(source, target)  # It checks the shapes.

    def each(*at: Expr) -> Stmt:
        place = tiles.element(target, at)
        return Evaluate(update(AddressOf(place.buffer, place.indices), tiles.element(source, at) if is_tile else value))

    emit_tile_op(name, tiles.loop_nest(tiles.extents(target), each))
    return None
