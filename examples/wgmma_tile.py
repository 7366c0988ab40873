"""One 64x64 tile of `A @ B.T` with Hopper's own instructions, TMA and wgmma, which tiles are lowered to.

It has the parts of a real GEMM, without the ring of stages and the producer warpgroup. Wait for phase 0 each time, or
leave out `T.wgmma_wait`, and the simulator names the line.
"""

import numpy as np

import tir
from tir.script import T


@T.prim_func
def wgmma_tile(A: T.Buffer((64, 256), "float16"), B: T.Buffer((64, 256), "float16"), C: T.Buffer((64, 64), "float32")):
    # 1. The host describes each operand, and the box of it that one copy moves.
    a_map = T.tensor_map(A[0, 0], shape=[64, 256], strides=[256], box=[64, 64], swizzle=128)
    b_map = T.tensor_map(B[0, 0], shape=[64, 256], strides=[256], box=[64, 64], swizzle=128)
    # 2. The compiler cannot see when a TMA copy completes, so the kernel places its own barriers.
    with T.device_region(attrs={"tir.own_barriers": True}):
        thread = T.launch_thread("threadIdx.x", 128)
        A_shared = T.decl_buffer((64, 64), "float16", scope="shared", align=1024)
        B_shared = T.decl_buffer((64, 64), "float16", scope="shared", align=1024)
        Full = T.decl_buffer((1,), "uint64", scope="shared")
        Acc = T.decl_buffer((32,), "float32", scope="local")
        if thread == 0:
            T.mbarrier_init(Full[0], 1)
        for ko in range(4):
            T.tvm_storage_sync("shared")  # The barrier is ready, and every warp has done with the tiles.
            # 3. One thread starts both copies, and tells the barrier how many bytes to wait for.
            if thread == 0:
                T.mbarrier_expect(Full[0], 2 * 64 * 64 * 2)
                T.tma_load(A_shared[0, 0], a_map, [0, ko * 64], Full[0])
                T.tma_load(B_shared[0, 0], b_map, [0, ko * 64], Full[0])
            T.mbarrier_wait(Full[0], ko % 2)
            # 4. The warpgroup starts four MMAs with a K of 16, and waits for them.
            T.wgmma_fence()
            for k in T.unroll(4):
                a_desc = T.meta_var(T.wgmma_descriptor(A_shared[0, k * 16], leading=16, stride=8 * 128))
                b_desc = T.meta_var(T.wgmma_descriptor(B_shared[0, k * 16], leading=16, stride=8 * 128))
                T.wgmma(Acc[0], a_desc, b_desc, 64, accumulate=ko > 0 or k > 0)
            T.wgmma_commit()
            T.wgmma_wait()
        # 5. The epilogue. A thread's accumulator fragment holds pairs of adjacent columns from two rows.
        for e in T.unroll(32):
            row = thread // 32 * 16 + thread % 32 // 4 + e // 2 % 2 * 8
            C[row, e // 4 * 8 + thread % 4 * 2 + e % 2] = Acc[e]


def example() -> tuple[list[np.ndarray], np.ndarray]:
    """The arguments, and what the last of them should become."""
    a, b = np.random.default_rng(0).standard_normal((2, 64, 256)).astype("float16")
    return [a, b, np.empty((64, 64), "float32")], a.astype("float64") @ b.astype("float64").T


if __name__ == "__main__":
    arguments, expected = example()
    tir.build(wgmma_tile, "cuda-sim -arch=sm_90a")(*arguments)
    print(f"The largest error is {np.abs(arguments[-1] - expected).max():.1e}.")
