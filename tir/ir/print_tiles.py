"""Tile operations as script."""

from tir.ir import indexing, ops
from tir.ir.buffer import BufferRegion
from tir.ir.equality import structural_equal
from tir.ir.print_expr import ExprPrinter, quote
from tir.ir.tiles import (
    POLICIES, PRECISIONS, Copy, Fill, Gemm, PermuteStorage, Reduce, Scan, TileOp, WaitGemm, long_axes,
)  # fmt: skip


def tile_statement(printer: ExprPrinter, stmt: TileOp | PermuteStorage) -> str:
    def tile(region: BufferRegion) -> str:
        is_whole = structural_equal(region, indexing.whole(region.buffer))
        return printer.name(region.buffer) if is_whole else printer.region(region)

    def call(name: str, *args: str, **keywords: object) -> str:
        """A keyword that is false has its default."""
        annotations = getattr(stmt, "annotations", None)
        keywords["annotations"] = annotations and printer.attribute(annotations)
        return f"T.{name}({', '.join([*args, *(f'{key}={value}' for key, value in keywords.items() if value)])})"

    match stmt:
        case Fill(dst, value):
            return call("fill", tile(dst), printer.expr(value))
        case Copy(src, dst, True):
            return call("atomic_add", tile(dst), tile(src) if long_axes(src) else _slice(src, printer))
        case Copy(src, dst, _, None):
            return call("copy", tile(src), tile(dst))
        case Copy(src, dst, _, barrier) if barrier is not None:
            return call("tma_copy", tile(src), tile(dst), barrier=printer.element(barrier.buffer, barrier.indices))
        case Gemm(a, b, c, clear):
            return call(
                "gemm",
                *map(tile, (a, b, c)),
                transpose_A=stmt.transpose_a,
                transpose_B=stmt.transpose_b,
                policy=stmt.policy != POLICIES[0] and quote(stmt.policy),
                clear_accum=bool(known) if (known := ops.constant_value(clear)) is not None else printer.expr(clear),
                precision=stmt.precision != PRECISIONS[0] and quote(stmt.precision),
                is_async=stmt.is_async,
            )
        case WaitGemm(pending):
            return call("wait_wgmma", str(pending))
        case Reduce(sources, results, op, axes, clear, reducer):
            lists = (
                tile(each[0]) if len(each) == 1 else f"[{', '.join(map(tile, each))}]" for each in (sources, results)
            )
            dim = str(axes[0] if len(axes) == 1 else list(axes))
            combiner = printer.piece(reducer) if reducer else quote(op)
            return call("reduce", *lists, combiner, dim=dim, clear=not clear and "False")
        case Scan(src, dst, axis, reverse, op):
            return call("cumsum", tile(src), tile(dst), dim=str(axis), reverse=reverse, op=op != "sum" and quote(op))
        case PermuteStorage(buffer, indices, position):
            name = printer.name(buffer)
            return f"T.annotate_layout({{{name}: T.Layout({name}.shape, {printer.function(indices, position)})}})"
    raise NotImplementedError(type(stmt))


def _slice(region: BufferRegion, printer: ExprPrinter) -> str:
    """Also of a single element, which would otherwise be read as a value."""
    return f"{printer.name(region.buffer)}[{', '.join(':'.join(printer.bounds(axis)) for axis in region.ranges)}]"
