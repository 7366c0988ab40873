"""Place the shared tiles of a kernel, so that those whose live ranges are disjoint overlap."""

from tir.analysis.launch import SHARED_SCOPES
from tir.analysis.placement import place_largest_first
from tir.analysis.tile_kernels import TileKernel, rewrite_tile_kernels
from tir.ir import Allocate, Bind, Buffer, Call, PrimFunc, Stmt, Var, indexing, ops, ptx, rewrite, seq, walk
from tir.ir.function import OWN_BARRIERS
from tir.ir.tiles import SHARED_OFFSET, Copy, Gemm, Reduce, Scan, constant_shape
from tir.transforms.base import prim_func_pass
from tir.transforms.tile import reduce, scan
from tir.transforms.tile.annotations import IS_SPECIALIZED, Tiles, annotated
from tir.transforms.tile.liveness import Liveness

# To reuse memory can cost a barrier, which a smaller saving is not worth.
_MIN_REUSED_BYTES = 1024


@prim_func_pass
def PlanSharedMemory(func: PrimFunc) -> PrimFunc:
    """
    A = T.alloc_shared(...)    ->    A = T.decl_buffer(..., annotations={"tir.shared_offset": [0, 16384]})
    (the last use of A)              C = T.decl_buffer(..., annotations={"tir.shared_offset": [0, 8192]})
    C = T.alloc_shared(...)

    ThreadSync orders the uses of tiles that overlap, and MergeSharedMemoryAllocations puts them at their offsets.
    """
    return rewrite_tile_kernels(func, lambda kernel, _: _placed(kernel)) if func.target and func.target.is_gpu else func


def _placed(kernel: TileKernel) -> Stmt:
    places, known = plan(kernel), Tiles(kernel)
    body = rewrite(kernel.body, {Allocate: lambda each: seq() if each.data in places else each})
    used = {*walk(body, Var), *(each.data for each in walk(body, Buffer))}
    top = [annotated(known.allocations[data], SHARED_OFFSET, place) for data, place in places.items() if data in used]
    return kernel.with_body(seq(top, body)).joined()


def plan(kernel: TileKernel) -> dict[Var, tuple[int, int]]:
    """The first byte and the end of each shared tile of a constant size. The largest go first, as low as they fit."""
    known, calls = Tiles(kernel), list(walk(kernel.body, Call))
    sizes, alignments = dict[Var, int](), dict[Var, int]()
    for data, allocation in known.allocations.items():
        buffer = allocation.buffer
        if buffer.scope() in SHARED_SCOPES and constant_shape(buffer.layout) is not None:
            swizzle = known.swizzle(buffer)
            count = swizzle.size if swizzle.width else ops.constant_value(indexing.flat_size(buffer)) or 0
            sizes[data] = -(-count * buffer.dtype.bits * buffer.dtype.lanes // 8)
            alignments[data] = (
                max(swizzle.alignment, buffer.align) if sizes[data] >= swizzle.alignment else max(16, swizzle.width * 8)
            )

    # The order of the text says nothing of threads that wait for each other, or of the program's own waits.
    is_ordered = kernel.region.attrs.get(IS_SPECIALIZED) or not any(
        call.op in (ptx.MBARRIER_WAIT, ptx.NAMED_BARRIER, ptx.NAMED_BARRIER_ARRIVE) for call in calls
    )
    is_ordered &= not any(gemm.is_async for gemm in walk(kernel.body, Gemm))
    is_ordered &= not kernel.region.attrs.get(OWN_BARRIERS)  # Nobody would add the barriers that reuse needs.
    liveness = Liveness(kernel.body)
    live = liveness.ranges(lasting=[copy.src.buffer.data for copy in walk(kernel.body, Copy)])
    lasting = [call for call in calls if call.op.feature and call.op is not ptx.LDMATRIX]
    escaped = {root for call in lasting for root in liveness.effects.of(call).roots}
    escaped |= {
        root for let in walk(kernel.body, Bind) if let.var.dtype.is_handle for root in liveness.effects.roots(let.var)
    }

    def may_overlap(a: Var, b: Var) -> bool:
        are_reusable = is_ordered and all(sizes[each] >= _MIN_REUSED_BYTES and each not in escaped for each in (a, b))
        return bool(are_reusable) and (live[a][1] < live[b][0] or live[b][1] < live[a][0])

    used = {data: size for data, size in sizes.items() if data in live}
    starts = place_largest_first(used, lambda a: (b for b in used if not may_overlap(a, b)), alignments.__getitem__)
    places = {data: (start, start + sizes[data]) for data, start in starts.items()}
    return places | {data: (0, 0) for data in sizes if data not in live}


def shared_bytes(kernel: TileKernel) -> int:
    """All that the kernel will need, with the scratch of its reductions and scans."""
    known = Tiles(kernel)
    scratch = [reduce.scratch_bytes(each, known) for each in walk(kernel.body, Reduce)]
    scratch += [scan.scratch_bytes(each, known) for each in walk(kernel.body, Scan)]
    end = max((end for _, end in plan(kernel).values()), default=0)
    return sum(size + -size % 16 for size in (end, *scratch))
