"""A float16 GEMM, `C = A @ B.T`, scheduled by hand for the tensor cores in two ways."""

import numpy as np

import tir
from tir.script import T
from tir.tvm_intrinsics.cuda import get_wmma_intrin_group


def linear(m, n, k):
    @T.prim_func
    def main(A: T.Buffer((m, k), "float16"), B: T.Buffer((n, k), "float16"), C: T.Buffer((m, n), "float16")):
        Sums = T.alloc_buffer((m, n), "float32")
        for i, j, r in T.grid(m, n, k):
            with T.block("gemm"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    Sums[vi, vj] = 0.0
                Sums[vi, vj] += T.float32(A[vi, vk]) * T.float32(B[vj, vk])
        for i, j in T.grid(m, n):
            with T.block("round"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = T.float16(Sums[vi, vj])

    return main


def fetch(sch, operand, loop):
    """A shared tile of an operand in each iteration of `loop`. Any padding is added on the way."""
    tile = sch.cache_read("gemm", operand, "shared.dyn")
    sch.compute_at(tile, loop)
    for padding in sch.get_producers(tile):
        sch.compute_inline(padding)
    return tile


def write_back(sch, scope, loop):
    """The epilogue, at the end of `loop`, from an accumulator in `scope`."""
    copy = sch.cache_write("gemm", 0, scope)
    sch.reverse_compute_at(copy, loop)
    while consumers := sch.get_consumers(copy):
        sch.reverse_compute_inline(consumers[0])
    return copy


def with_warps(func, block_m=128, block_n=128, block_k=64, warps=(2, 2), stages=3):
    """As TVM's dlight does it: each warp has its own fragments, and multiplies them with wmma."""
    sch = tir.Schedule(func)
    sch.pad_einsum("gemm", [block_m, block_n, block_k])
    i, j, k = sch.get_loops("gemm")
    i_block, i_warp, i_tile, i_in = sch.split(i, [None, warps[0], block_m // warps[0] // 16, 16])
    j_block, j_warp, j_tile, j_in = sch.split(j, [None, warps[1], block_n // warps[1] // 16, 16])
    k_stage, k_tile, k_in = sch.split(k, [None, block_k // 16, 16])
    sch.reorder(i_block, j_block, i_warp, j_warp, k_stage, k_tile, i_tile, j_tile, i_in, j_in, k_in)
    warp = sch.fuse(i_warp, j_warp)
    sch.bind(i_block, "blockIdx.y")
    sch.bind(j_block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")

    def share_among_lanes(block, outer=()):
        *_, lane, vector = loops = sch.split(sch.fuse(*sch.get_loops(block)[-2:]), [None, *outer, 32, 8])
        sch.bind(lane, "threadIdx.x")
        sch.vectorize(vector)
        return loops

    def tensorize(block, role):
        rows, columns = (sch.split(loop, [None, 16]) for loop in sch.get_loops(block)[-2:])
        sch.reorder(columns[0], rows[1])
        sch.tensorize(rows[1], intrinsics[role])

    intrinsics = get_wmma_intrin_group("shared.dyn", "shared.dyn", "float16", "float32", trans_b=True)
    for operand, role in enumerate("ab"):
        tile = fetch(sch, operand, k_stage)
        sch.bind(share_among_lanes(tile, [warps[0] * warps[1]])[1], "threadIdx.y")
        sch.storage_align(tile, 0, axis=-2, factor=16, offset=8)
        fragments = sch.cache_read("gemm", operand, f"wmma.matrix_{role}")
        sch.compute_at(fragments, k_tile)
        tensorize(fragments, f"load_{role}")
    share_among_lanes(write_back(sch, "shared.dyn", warp))
    store = sch.cache_write("gemm", 0, "wmma.accumulator")
    sch.reverse_compute_at(store, warp)
    sch.storage_align(store, 0, axis=-2, factor=32, offset=8)
    tensorize(store, "store")
    sch.tensorize(sch.get_loops(sch.decompose_reduction("gemm", k_stage))[-2], intrinsics["init"])
    sch.tensorize(i_in, intrinsics["compute"])
    sch.annotate(k_stage, "software_pipeline_stage", [0, 0, stages - 1])
    sch.annotate(k_stage, "software_pipeline_order", [0, 1, 2])
    sch.annotate(k_stage, "software_pipeline_async_stages", [0])
    return sch


def with_tiles(func, block_m=128, block_n=256, block_k=64, stages=4):
    """The schedule stops at a block's tiles, and leaves threads, fragments and instructions to the tile passes."""
    sch = tir.Schedule(func)
    sch.pad_einsum("gemm", [block_m, block_n, block_k])
    i, j, k = sch.get_loops("gemm")
    i_block, i_in = sch.split(i, [None, block_m])
    j_block, j_in = sch.split(j, [None, block_n])
    k_stage, k_in = sch.split(k, [None, block_k])
    sch.reorder(i_block, j_block, k_stage, i_in, j_in, k_in)
    sch.bind(i_block, "blockIdx.y")
    sch.bind(j_block, "blockIdx.x")
    for operand in range(2):
        fetch(sch, operand, k_stage)
    write_back(sch, "local", j_block)
    sch.decompose_reduction("gemm", k_stage)
    sch.tensorize(i_in, "tile_gemm")
    sch.annotate(k_stage, "software_pipeline_stage", [0, 0, stages - 1])
    return sch


if __name__ == "__main__":
    a, b = (np.random.randint(-2, 3, (rows, 72)).astype("float16") for rows in (40, 24))
    for schedule in (with_warps, with_tiles):
        sch = schedule(linear(40, 24, 72), block_m=64, block_n=32, block_k=32)
        tir.build(sch.mod, "cuda-sim")(a, b, c := np.empty((40, 24), "float16"))
        assert (c == a @ b.T).all()
        print(sch.trace)
