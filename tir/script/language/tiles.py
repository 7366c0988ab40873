"""The tile language: kernels whose statements work on whole tiles. The names and signatures are TileLang's.

A tile is written as a buffer, as a slice of one, or as the element at its corner. An element takes its extents from the
other side of a copy.
"""

import enum
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tir import ir
from tir.analysis.jumps import loop_jumps
from tir.analysis.launch import SHARED_SCOPES
from tir.arith import simplify
from tir.arith.algebra import delinearize
from tir.arith.tabulate import tabulate
from tir.errors import TirError
from tir.ir import (
    BLOCK_AXES, GRID_AXES, INT32, INT64, Buffer, BufferLoad, BufferRegion, Expr, ForKind, LaunchThread, Range, Seq,
    Stmt, Var, indexing, intrinsics, ops, ptx, seq, tiles,
)  # fmt: skip
from tir.ir.expr import require_integer
from tir.ir.function import CLUSTER, as_attribute
from tir.ir.target import WARP_SIZE
from tir.script.builder import Scope, active_builder, current
from tir.script.language import buffers, control_flow, external
from tir.script.language.control_flow import Annotations
from tir.script.language.types import dtype_of
from tir.script.names import name_symbol

_WARPGROUP = 4 * WARP_SIZE


# Kernels and threads.


@dataclass
class _KernelScope(Scope):
    blocks: list[LaunchThread] = field(default_factory=list)
    threads: list[LaunchThread] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)


def _open_kernel() -> _KernelScope | None:
    builder = active_builder()
    return next((scope for scope in builder.scopes if isinstance(scope, _KernelScope)), None) if builder else None


def enclosing_kernel(user: str) -> _KernelScope:
    current(user)
    if (scope := _open_kernel()) is None:
        raise TirError(f"T.{user} belongs in a tile kernel", hint="put it under `with T.Kernel(blocks) as block:`")
    return scope


def _folded(value: Any) -> Expr:
    """As a constant, if the lets that it is made of reduce it to one."""
    expr = inlined = ops.as_expr(value)
    require_integer("the size of a tile", expr)
    if isinstance(expr, ir.IntImm) or (builder := active_builder()) is None:
        return expr
    mutable = builder.variables.assigned_later
    while lets := {
        var: builder.lets[var]
        for var in ir.walk(inlined, Var)
        if var in builder.lets and var not in mutable and builder.lets[var].is_pure
    }:
        inlined = ir.substitute(inlined, lets)
    return folded if isinstance(folded := simplify(inlined), ir.IntImm) else expr


def _constants(what: str, values: Any) -> tuple[int, ...]:
    sizes = [_folded(each) for each in (values if isinstance(values, list | tuple) else [values])]
    for size in sizes:
        if not isinstance(size, ir.IntImm) or size.value < 1:
            raise TirError(f"{what} must be a positive constant, not `{size}`")
    return tiles.constant_shape(sizes) or ()


def Kernel(
    *blocks: Any, threads: Any = 128, cluster: int = 1, prelude: str | None = None, attrs: Annotations = None
) -> Scope:
    """For `with`: a kernel on a grid of one to three axes. It gives the indices of the block.

    Each thread runs the body, and all of them together run its tile operations. `threads` is a count or up to three.
    `cluster` neighbours along the first axis share the tiles that they all load.
    """
    current("Kernel")
    counts = _constants("the number of threads", 128 if threads is None else threads)
    if _open_kernel() or len(blocks) > 3 or not 1 <= len(counts) <= 3:
        raise TirError("a T.Kernel has up to three axes of blocks and of threads, and cannot stand in another")
    external.import_source(prelude)

    def launches(axes: Sequence[ir.ThreadAxis], extents: Sequence[Any]) -> list[LaunchThread]:
        sizes = [ops.as_expr(extent) for extent in extents]
        return [LaunchThread(Var("", size.dtype), axis, size, seq()) for axis, size in zip(axes, sizes, strict=False)]

    def wrap(body: Seq) -> Stmt:
        for launch in reversed([*scope.blocks, *scope.threads]):
            name_symbol(launch.var, launch.axis[0] + launch.axis[-1])
            body = seq(launch.replace(body=body).at(scope.span))
        return ir.DeviceRegion(body, attrs=as_attribute(scope.attrs))

    scope = _KernelScope("T.Kernel", wrap)
    scope.blocks, scope.threads = launches(GRID_AXES, blocks or [1]), launches(BLOCK_AXES, counts)
    scope.attrs = {**(attrs or {}), tiles.TILE_KERNEL: True, **({CLUSTER: cluster} if cluster != 1 else {})}
    scope.value = [launch.var for launch in scope.blocks] if len(blocks) > 1 else scope.blocks[0].var
    return scope


def _binding(launches: list[LaunchThread], dim: int) -> Expr:
    if dim not in range(3):
        raise TirError(f"the axes of threads and of blocks are 0, 1 and 2, not {dim!r}")
    return launches[dim].var if dim < len(launches) else ops.const(0, INT32)


def get_thread_binding(dim: int = 0) -> Expr:
    """This thread's index along an axis of its block."""
    return _binding(enclosing_kernel("get_thread_binding").threads, dim)


def get_block_binding(dim: int = 0) -> Expr:
    """This block's index along an axis of the grid."""
    return _binding(enclosing_kernel("get_block_binding").blocks, dim)


def thread_number(user: str) -> Expr:
    number = ops.const(0, INT32)
    for launch in reversed(enclosing_kernel(user).threads):
        number = number * launch.extent + launch.var
    return number


def ws(*groups: int) -> Scope:
    """For `with`: code for these warpgroups of 128 threads alone. An `if` on the thread's index does the same."""
    warpgroup = thread_number("ws") // _WARPGROUP
    branch = ir.If(ops.any_of(ops.equal(warpgroup, each) for each in groups), seq())
    return Scope("T.ws", lambda body: branch.replace(then_body=body), is_branch=True)


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> Expr:
    """A barrier for the threads that are here, or the named barrier `barrier_id` for `arrive_count` of them.

    The compiler inserts those that shared memory needs.
    """
    if barrier_id is None or arrive_count is None:
        return ops.call(intrinsics.BARRIER, "shared")
    return ops.call(ptx.NAMED_BARRIER, barrier_id, _folded(arrive_count))


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Rasterize the grid in panels of this many rows, or columns, so that the blocks of a wave share more in L2."""
    if order not in ("row", "col", "column"):
        raise TirError(f'the order of a rasterization is "row" or "column", not {order!r}')
    if enable:
        panel = _constants("a panel's size", panel_size)
        enclosing_kernel("use_swizzle").attrs[tiles.RASTERIZATION] = *panel, order[:3]


# Loops.


def Parallel(*extents: Any, coalesced_width: int | None = None, annotations: Annotations = None) -> Scope:
    """Nested loops whose independent iterations are shared among the threads.

    A sum, maximum or minimum into an element that several iterations have in common is a reduction.
    """
    enclosing_kernel("Parallel")
    if not extents:
        raise TirError("T.Parallel takes an extent for each of its loops")
    loops = [
        control_flow.loop(ForKind.TILE, _folded(extent), None, None, None if axis else annotations)
        for axis, extent in enumerate(extents)
    ]
    return _with_structured_body(control_flow.nested(loops, is_parallel=True))


def _with_structured_body(loop: Scope) -> Scope:
    wrap = loop.wrap
    loop.wrap = lambda body: wrap(_without_continues(body))
    return loop


def _without_continues(body: Seq) -> Seq:
    """`if skip: continue` becomes a branch around the rest, which can be pipelined or shared among threads."""
    for at, stmt in enumerate(body.stmts):
        if not any(isinstance(jump, ir.Continue) for jump in loop_jumps(seq(stmt))):
            continue
        before, rest = body.stmts[:at], body.stmts[at + 1 :]
        if not isinstance(stmt, ir.If):
            return seq(before) if isinstance(stmt, ir.Continue) else body
        sides = stmt.then_body, stmt.else_body
        if rest and not any(map(_ends_in_continue, sides)):
            return body  # Both sides would need a copy of the rest.
        taken, other = (_without_continues(side if _ends_in_continue(side) else seq(side, rest)) for side in sides)
        branch = ir.If(stmt.condition, taken, other) if taken.stmts else ir.If(ops.logical_not(stmt.condition), other)
        return seq(*before, branch.at(stmt))
    return body


def _ends_in_continue(body: Seq) -> bool:
    return bool(body.stmts) and isinstance(body.stmts[-1], ir.Continue)


def Pipelined(start: Any, stop: Any = None, num_stages: int = 0, **schedule: Any) -> Scope:
    """A serial loop, whose copies to shared memory run up to `num_stages` iterations ahead of the rest.

    TileLang's `order`, `stage`, `sync` and `group` are accepted, and change nothing.
    """
    for unknown in schedule.keys() - {"order", "stage", "sync", "group"}:
        raise TirError(f"T.Pipelined has no keyword argument `{unknown}`")
    stages = ops.constant_value(_folded(0 if num_stages is None else num_stages))
    if stages is None or stages < 0:
        raise TirError(f"`num_stages` must be a constant that is not negative, not `{num_stages}`")
    return _with_structured_body(control_flow.loop(ForKind.PIPELINED, start, stop, None, {tiles.NUM_STAGES: stages}))


def Persistent(domain: Sequence[Any], wave_size: Any, index: Any, group_size: int = 8) -> Scope:
    """A loop over every `wave_size`-th tile of `domain`, from the tile `index`. It gives the tile's coordinates.

    Tiles are numbered down panels of `group_size` columns, so that a wave shares its operands in L2.
    """
    sizes, (group,) = [ops.as_expr(size) for size in domain], _constants("`group_size`", group_size)
    total, wave = ops.product(sizes, INT32), Var("wave")
    tile, coordinates = Var("tile"), [Var("") for _ in sizes]
    row, column = tiles.rasterize(tile, ops.product(sizes[:-1], INT32), ops.cast(INT32, sizes[-1]), group)
    values = [ops.cast(INT32, value) for value in (*delinearize(row, sizes[:-1]), column)]
    first, step = ops.cast(INT32, index), ops.cast(INT32, wave_size)
    lets = [ir.Bind(tile, first + wave * step), *map(ir.Bind, coordinates, values)]
    count = ops.ceildiv(total - first, step)
    return Scope("a loop", lambda body: ir.serial_loop(wave, count, *lets, body), coordinates, "for")


# Memory.


def _allocate(user: str, shape: Any, dtype: Any, scope: str) -> Buffer:
    if scope != "local":
        enclosing_kernel(user)
    buffer = ir.new_buffer("", dtype_of(dtype), _constants("the size of a tile", shape), scope)
    current(user).emit(ir.allocate(buffer))
    return buffer


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    """An uninitialised tile in shared memory. The compiler chooses its swizzle, and reuses its memory."""
    if scope not in SHARED_SCOPES:
        raise TirError(f'the scope of a shared tile is "shared.dyn" or "shared", not {scope!r}')
    return _allocate("alloc_shared", shape, dtype, "shared.dyn")


def alloc_fragment(shape: Any, dtype: Any, scope: str = tiles.FRAGMENT) -> Buffer:
    """An uninitialised tile that is spread over the registers of the threads. The compiler chooses its layout."""
    return _allocate("alloc_fragment", shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An uninitialised array, of which each thread has its own."""
    return _allocate("alloc_local", shape, dtype, scope)


def view(src: Buffer, shape: Any = None, dtype: Any = None) -> Buffer:
    """The same memory with another shape, or as another type."""
    if not isinstance(src, Buffer) or not _is_contiguous(src):
        raise TirError(f"only a whole, compact buffer can be viewed or reshaped, and `{src}` is not one")
    element = src.dtype if dtype is None else dtype_of(dtype)
    old_bits, bits = (each.bits * each.lanes for each in (src.dtype, element))
    if shape is None:
        shape = (*src.shape[:-1], *(size * old_bits // bits for size in src.shape[-1:]))
    sizes = [_folded(size) for size in (shape if isinstance(shape, list | tuple) else [shape])]
    old, new = tiles.constant_shape(src.shape), tiles.constant_shape(sizes)
    if old is not None and new is not None and math.prod(old) * old_bits != math.prod(new) * bits:
        raise TirError(f"cannot view `{src.name}`, which is {src.dtype} of shape {old}, as {element} of shape {new}")
    offset = None
    if ops.constant_value(src.elem_offset) != 0:
        position = ops.cast(INT64, _folded(src.elem_offset)) * old_bits
        if ops.constant_value(simplify(position % bits)) != 0:
            raise TirError(f"cannot view `{src.name}` as {element}: it may start in the middle of such an element")
        offset = src.elem_offset if bits == old_bits else simplify(position // bits)
    return buffers.decl_buffer(sizes, element, data=src.data, elem_offset=offset)


def _strides_of(buffer: Buffer) -> list[Expr]:
    """A buffer that is matched to a region has the strides of that region's buffer, whatever it states."""
    builder = active_builder()
    if builder is None or (source := builder.view_sources.get(buffer)) is None:
        return indexing.strides_of(buffer)
    return _strides_of(source.buffer)[len(source.ranges) - len(buffer.shape) :]


def _is_contiguous(buffer: Buffer) -> bool:
    axes = zip(buffer.shape, _strides_of(buffer), indexing.strides_of(buffer.replace(strides=())), strict=True)
    return all(ops.constant_value(size) == 1 or ops.constant_value(simplify(a - b)) == 0 for size, a, b in axes)


def reshape(src: Buffer, shape: Any) -> Buffer:
    """The same elements in another shape."""
    return view(src, shape)


@dataclass
class Layout:
    """Where each element of a tensor is stored: `forward_fn` maps its indices to those of a row-major box."""

    shape: Sequence[Any]
    forward_fn: Callable[..., Any]


def annotate_layout(layouts: Mapping[Buffer, Any]) -> None:
    """Give global tensors a `T.Layout` for the whole of this kernel. For any other tile, a layout is a hint."""
    enclosing_kernel("annotate_layout")
    for buffer, layout in layouts.items():
        if not isinstance(buffer, Buffer):
            raise TirError(f"T.annotate_layout takes a dict from buffers to layouts, and `{buffer}` is no buffer")
        if buffer.scope() == "global" and isinstance(layout, Layout):
            current("annotate_layout").emit(_permutation(buffer, layout))


def _permutation(buffer: Buffer, layout: Layout) -> Stmt:
    shape = _constants("the size of a tensor with a layout", buffer.shape)
    names = list(inspect.signature(layout.forward_fn).parameters)
    indices = tuple(Var(names[axis] if len(names) == len(shape) else f"i{axis}") for axis in range(len(shape)))
    result = layout.forward_fn(*indices)
    position = tuple(map(ops.as_expr, result if isinstance(result, list | tuple) else [result]))
    grid = dict(zip(indices, np.indices(shape, sparse=True), strict=True))
    values = [tabulate(each, grid) for each in position]
    box = tuple(int(each.max()) + 1 for each in values if each is not None and each.min() >= 0)
    if len(box) < len(position) or math.prod(box) > math.prod(shape) or buffer.strides:
        hint = "make each size a multiple of what the layout divides it by"
        raise TirError(f"this layout does not keep the elements of `{buffer.name}` within its memory", hint=hint)
    return tiles.PermuteStorage(buffer, indices, position, box)


# Operations on tiles.


def _tile(value: Any) -> BufferRegion:
    region = indexing.as_region(value)
    ranges = tuple(each.replace(extent=ops.cast(each.start.dtype, _folded(each.extent))) for each in region.ranges)
    return region.replace(ranges=ranges)


def _resized(region: BufferRegion, sizes: Mapping[int, Expr]) -> BufferRegion:
    ranges = [
        Range(each.start, ops.cast(each.start.dtype, sizes.get(axis, 1))) for axis, each in enumerate(region.ranges)
    ]
    return region.replace(ranges=tuple(ranges))


def _like(region: BufferRegion, model: BufferRegion) -> BufferRegion:
    """With the model's extents. A corner takes them from the last axis back, and a slice along its long axes."""
    rank, wanted = len(region.ranges), tiles.extents(model)
    if len(axes := tiles.long_axes(region)) != len(wanted):
        aligned = [axis + rank - len(model.ranges) for axis in tiles.long_axes(model)]
        fallback = aligned if min(aligned, default=0) >= 0 else list(range(rank - len(wanted), rank))
        if len(wanted) > rank or (len(axes) > len(wanted) > 0) or not set(axes) <= set(fallback):
            return region
        axes = fallback
    return _resized(region, dict(zip(axes, wanted, strict=True)))


def paired(src: Any, dst: Any) -> tuple[BufferRegion, BufferRegion]:
    """Where their extents differ, a constant shape wins, and then the side that is nearer the registers."""
    source, target = _tile(src), _tile(dst)

    def weight(given: Any, region: BufferRegion) -> tuple[bool, bool, int]:
        scope, is_constant = region.buffer.scope(), tiles.constant_shape(tiles.extents(region)) is not None
        return not isinstance(given, BufferLoad), is_constant, (scope != "global") + scope.startswith("local")

    if weight(src, source) >= weight(dst, target):
        return source, _like(target, source)
    return _like(source, target), target


def emit_tile_op(user: str, op: Stmt) -> None:
    enclosing_kernel(user)
    current(user).emit(op)


def copy(
    src: Any, dst: Any, *, coalesced_width: int | None = None, disable_tma: bool = False,
    eviction_policy: str | None = None, annotations: Annotations = None,
) -> None:  # fmt: skip
    """Copy a tile, and cast it. Outside a global tensor, reads give zero and writes are dropped."""
    hints = {**(annotations or {}), **({tiles.DISABLE_TMA: True} if disable_tma else {})}
    emit_tile_op("copy", tiles.Copy(*paired(src, dst), annotations=as_attribute(hints)))


def tma_copy(
    src: Any, dst: Any, *, barrier: Any = None, eviction_policy: str | None = None, annotations: Annotations = None
) -> None:
    """Start a copy to shared memory that the present phase of `barrier` waits for. It neither arrives nor waits."""
    place = None if barrier is None else _barrier(barrier)
    emit_tile_op("tma_copy", tiles.Copy(*paired(src, dst), barrier=place, annotations=as_attribute(annotations or {})))


def atomic_add_tile(dst: Any, src: Any, annotations: Annotations = None) -> bool:
    """Emit `T.atomic_add` of a tile, if that is what the operands are. In a parallel loop a slice is a vector."""
    if not (_open_kernel() and isinstance(src, Buffer | BufferRegion)):
        return False
    is_in_parallel = any(scope.is_parallel for scope in current("atomic_add").scopes)
    if isinstance(src, BufferRegion) and (is_in_parallel or src.buffer.scope() == "local"):
        return False
    hints = as_attribute(annotations or {})
    emit_tile_op("atomic_add", tiles.Copy(*paired(src, dst), is_atomic=True, annotations=hints))
    return True


def fill(buffer: Any, value: Any) -> None:
    """Set every element of a tile."""
    region = _tile(buffer)
    emit_tile_op("fill", tiles.Fill(region, ops.convert(region.buffer.dtype, value)))


def clear(buffer: Any) -> None:
    """Set every element of a tile to zero."""
    fill(buffer, 0)


class GemmWarpPolicy(enum.StrEnum):
    """How to split an accumulator among the warps: evenly, by rows or by columns. It never changes a result."""

    Square = "Square"
    FullRow = "FullRow"
    FullCol = "FullCol"


def gemm(
    A: Any, B: Any, C: Any, transpose_A: bool = False, transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square, clear_accum: Any = False, *, precision: str = "ieee", is_async: bool = False,
    annotations: Annotations = None,
) -> None:  # fmt: skip
    """`C += A @ B`, or `C = A @ B` where `clear_accum` holds, on the tensor cores if they take the types and sizes.

    They take float32 only with `precision="tf32"`. If it `is_async`, call `T.wait_wgmma` before you tell other threads
    that its operands in shared memory are free.
    """
    if policy not in tiles.POLICIES or precision not in tiles.PRECISIONS:
        raise TirError(f"the policy of T.gemm is one of {tiles.POLICIES}, and its precision one of {tiles.PRECISIONS}")
    a, b, c = map(_tile, (A, B, C))
    options = bool(transpose_A), bool(transpose_B), str(policy), precision, bool(is_async)
    emit_tile_op("gemm", tiles.Gemm(a, b, c, ops.truth(clear_accum), *options, as_attribute(annotations or {})))


def wait_wgmma(pending: int = 0, *, annotations: Annotations = None) -> None:
    """Wait until all but the last `pending` asynchronous GEMMs are complete."""
    if pending not in range(8):
        raise TirError(f"T.wait_wgmma leaves 0 to 7 GEMMs pending, not {pending!r}")
    emit_tile_op("wait_wgmma", tiles.WaitGemm(int(pending), as_attribute(annotations or {})))


def axis_of(region: BufferRegion, dim: Any) -> int:
    rank, axis = len(region.ranges), ops.constant_value(_folded(dim))
    if axis is None or not -rank <= axis < rank:
        raise TirError(f"`{region.buffer.name}` has {rank} axes, and `{dim}` is not one of them")
    return axis % rank


def reduce(buffer: Any, out: Any, reduce_type: str | ir.Reducer, dim: Any = -1, clear: bool = True) -> None:
    """Reduce a tile along an axis or several: "sum", "prod", "max", "min", "absmax", "abssum", "bitand" and its kin.

    `out` lacks those axes, or has 1 there. Without `clear`, what it holds counts too. Extrema pass over NaN.
    Lists of tiles are reduced in one go, each by itself or together by a `T.comm_reducer`.
    """
    sources, results = (tuple(map(_tile, each if isinstance(each, list) else [each])) for each in (buffer, out))
    dims = dim if isinstance(dim, list | tuple) else [dim]
    axes = tuple(sorted({axis_of(source, each) for source in sources[:1] for each in dims}))
    op = "" if isinstance(reduce_type, ir.Reducer) else reduce_type
    reducer = ir.with_fresh_symbols(reduce_type) if isinstance(reduce_type, ir.Reducer) else None
    emit_tile_op("reduce", tiles.Reduce(sources, results, op, axes, bool(clear), reducer))


def _reduction(op: str) -> Callable[..., None]:
    def apply(buffer: Any, out: Any, dim: Any = -1, clear: bool = True) -> None:
        reduce(buffer, out, op, dim, clear)

    apply.__name__ = apply.__qualname__ = f"reduce_{op}"
    apply.__doc__ = f'`T.reduce` with "{op}".'
    return apply


reduce_sum, reduce_max, reduce_min, reduce_absmax = map(_reduction, ("sum", "max", "min", "absmax"))


def cumsum(src: Any, dst: Any = None, dim: Any = 0, reverse: bool = False, op: str = "sum") -> None:
    """The inclusive scan of a tile along an axis, in place unless `dst` is given. `op` is one of `T.reduce`'s."""
    source = _tile(src)
    target = source if dst is None else _tile(dst)
    emit_tile_op("cumsum", tiles.Scan(source, target, axis_of(source, dim), bool(reverse), op))


def im2col(
    img: Buffer, col: Any, nhw_step: Any, c_step: Any, kernel: Any, stride: Any, dilation: Any, pad: Any,
    eviction_policy: str | None = None,
) -> None:  # fmt: skip
    """Load the tile (`nhw_step`, `c_step`) of an NHWC image that is unfolded to (N * OH * OW, KH * KW * C)."""
    target = _tile(col)
    if not isinstance(img, Buffer) or len(img.shape) != 4 or len(axes := tiles.matrix_axes(target)) != 2:
        raise TirError("T.im2col takes an image of four axes, N, H, W and C, and a tile of two")
    (rows, columns), (batch, height, width, channels) = tiles.extents(target, axes), img.shape
    out_shape = [(size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in (height, width)]

    def load(i: Expr, j: Expr) -> Stmt:
        n, y, x = delinearize(nhw_step * rows + i, [batch, *out_shape])
        dy, dx, c = delinearize(c_step * columns + j, [kernel, kernel, channels])
        value = BufferLoad(img, (n, y * stride + dy * dilation - pad, x * stride + dx * dilation - pad, c))
        padded = ops.if_then_else(dy < kernel, value, ops.like(value, 0))
        return tiles.assign(tiles.element(target, (i, j), axes), padded)

    emit_tile_op("im2col", tiles.loop_nest((rows, columns), load))


# Barriers, for pipelines that are written by hand.


def alloc_barrier(arrive_count: Any) -> Buffer:
    """An array of mbarriers, one for each count. A phase ends when that many threads have arrived (sm_80)."""
    counts, builder = _constants("the count of a barrier", arrive_count), current("alloc_barrier")
    barriers = _allocate("alloc_barrier", len(counts), "uint64", "shared.dyn")
    starts = [ir.Evaluate(ops.call(ptx.MBARRIER_INIT, _barrier(barriers[at]), each)) for at, each in enumerate(counts)]
    builder.emit(ir.If(ops.equal(thread_number("alloc_barrier"), 0), seq([each.at(builder.span) for each in starts])))
    builder.emit(ir.Evaluate(sync_threads()))
    return barriers


def _barrier(barrier: Any) -> ir.AddressOf:
    address = barrier if isinstance(barrier, ir.AddressOf) else buffers.address_of(barrier)
    assert isinstance(address, ir.AddressOf)
    if address.buffer.dtype != "uint64" or address.buffer.scope() not in SHARED_SCOPES:
        raise TirError(f"`{address.buffer.name}` is not a barrier", hint="make one with T.alloc_barrier")
    return address


def barrier_arrive(barrier: Any) -> Expr:
    """Each thread that is here counts as one arrival."""
    return ops.call(ptx.MBARRIER_ARRIVE, _barrier(barrier))


def barrier_wait(barrier: Any, parity: Any) -> Expr:
    """Wait for the end of the barrier's phase of this parity. At first, a parity of 1 passes at once."""
    return ops.call(ptx.MBARRIER_WAIT, _barrier(barrier), ops.cast(INT32, parity))
