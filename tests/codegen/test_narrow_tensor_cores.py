"""The tensor-core instructions on types other than the 16-bit floats, and the TMA stores that add."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tir
from tests.codegen.test_ptx import OWN, numbered, small_integers
from tests.support import numpy_type
from tir.script import T

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def fragments(matrix, width):
    """A matrix as warps hold it, each with 16 rows, and each lane with runs of `width` elements."""
    blocks = matrix.reshape(-1, min(len(matrix) // 8, 2), 8, matrix.shape[1] // 4 // width, 4, width)
    return blocks.transpose(0, 2, 4, 3, 1, 5).reshape(len(blocks) * 32, -1)


def float8_mma(left, right):
    @T.prim_func
    def main(A: T.Buffer((16, 32), left), B: T.Buffer((8, 32), right), C: T.Buffer((32, 4), "float32")):
        for t in T.thread_binding(32, thread="threadIdx.x"):
            Left, Right = T.decl_buffer((16, 32), left, scope="shared"), T.decl_buffer((8, 32), right, scope="shared")
            a, b = T.decl_buffer(16, left, scope="local"), T.decl_buffer(8, right, scope="local")
            c = T.decl_buffer(4, "float32", scope="local")
            for i in range(16):
                Left[i, t] = A[i, t]
                if i < 8:
                    Right[i, t] = B[i, t]
            T.ldmatrix(a[0], Left[t % 16, t // 16 * 16])
            T.ldmatrix(b[0], Right[t % 8, t // 8 % 2 * 16], 2)
            c[0:4] = C[t, 0:4]
            T.mma(c[0], a[0], b[0], "m16n8k32")
            C[t, 0:4] = c[0:4]

    return main


def test_mma_multiplies_float8_that_ldmatrix_has_loaded(gpu):
    a, b = small_integers(16, 32, dtype=E4M3), small_integers(8, 32, dtype=E5M2, seed=1)
    gpu(float8_mma(E4M3, E5M2), a, b, c := np.ones((32, 4), "f4"))
    assert_array_equal(c, fragments(a.astype("f4") @ b.astype("f4").T + 1, 2))


def test_mma_on_float8_needs_sm_89():
    with pytest.raises(tir.TirError, match="T.mma on float8 needs sm_89 or later"):
        tir.build(float8_mma(E4M3, E4M3), "cuda-sim -arch=sm_86")


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_lane_gets_four_bytes_of_each_matrix_whatever_the_type(gpu, dtype):
    row = 16 // np.dtype(dtype).itemsize

    @T.prim_func
    def main(A: T.Buffer((32, row), dtype), Held: T.Buffer((32, row), dtype)):
        for t in T.thread_binding(32, thread="threadIdx.x"):
            Tile, Fragment = T.decl_buffer((32, row), dtype, scope="shared"), T.decl_buffer(row, dtype, scope="local")
            Tile[t, 0:row] = A[t, 0:row]
            T.ldmatrix(Fragment[0], Tile[t, 0])
            Held[t, 0:row] = Fragment[0:row]
            T.stmatrix(Tile[31 - t, 0], Fragment[0])
            A[t, 0:row] = Tile[t, 0:row]

    given = small_integers(32, row, dtype=dtype)
    gpu(main, a := given.copy(), held := np.zeros_like(given))
    assert_array_equal(held, given.reshape(4, 32, -1).transpose(1, 0, 2).reshape(32, -1))
    assert_array_equal(a, given[::-1])


def wgmma_product(left, right, result, n, transpose=False):
    """Each operand has rows of 128 bytes. The first two steps take A from registers, and the others do not."""
    k = 32 // numpy_type(left).itemsize

    @T.prim_func
    def main(
        A: T.Buffer((64, 4 * k), left),
        B: T.Buffer((n, 4 * k), right),
        Held: T.Buffer((128, 2 * k), left),
        C: T.Buffer((128, n // 2), result),
    ):
        a_map = T.tensor_map(A[0, 0], [64, 4 * k], [4 * k], [64, 4 * k], 128)
        b_map = T.tensor_map(B[0, 0], [n, 4 * k], [4 * k], [n, 4 * k], 128)
        with T.device_region(attrs=OWN):
            t = T.launch_thread("threadIdx.x", 128)
            Left = T.decl_buffer((64, 4 * k), left, scope="shared.dyn", align=1024)
            Right = T.decl_buffer((n, 4 * k), right, scope="shared.dyn", align=1024)
            Full = T.decl_buffer((1,), "uint64", scope="shared.dyn")
            Fragment, Sums = T.decl_buffer(k, left, scope="local"), T.decl_buffer(n // 2, result, scope="local")
            if t == 0:
                T.mbarrier_init(Full[0], 1)
                T.mbarrier_expect(Full[0], (64 + n) * 128)
                T.tma_load(Left[0, 0], a_map, [0, 0], Full[0])
                T.tma_load(Right[0, 0], b_map, [0, 0], Full[0])
            T.tvm_storage_sync("shared")
            for e in T.serial(k, annotations={"pragma_unroll": True}):
                Fragment[e] = Held[t, e]
            T.mbarrier_wait(Full[0], 0)
            T.wgmma_fence()
            for s in T.unroll(2):
                T.wgmma(Sums[0], Fragment[s * k // 2], T.wgmma_descriptor(Right[0, s * k], 16, 1024), n, s > 0)
            for s in T.unroll(2, 4):
                a = T.meta_var(T.wgmma_descriptor(Left[0, s * k], 16, 1024, transpose=transpose))
                T.wgmma(Sums[0], a, T.wgmma_descriptor(Right[0, s * k], 16, 1024), n)
            T.wgmma_commit()
            T.wgmma_wait()
            for e in T.serial(n // 2, annotations={"pragma_unroll": True}):
                C[t, e] = Sums[e]

    return main


@pytest.mark.parametrize(
    ("left", "right", "result", "n"),
    [
        ("float16", "float16", "float16", 16),
        ("float32", "float32", "float32", 8),
        (E5M2, E4M3, "float32", 40),
        (E4M3, E4M3, "float16", 8),
        ("int8", "uint8", "int32", 24),
    ],
)
def test_wgmma_multiplies_each_type_from_registers_and_from_shared_memory(gpu, left, right, result, n):
    width = 4 // numpy_type(left).itemsize
    a, b = small_integers(64, 32 * width, dtype=left), small_integers(n, 32 * width, dtype=right, seed=1)
    expected = fragments(a.astype("f8") @ b.astype("f8").T, 2)
    if left == "float32":
        a *= 1 + 2**-11  # TF32 drops these bits, and does not round.
    c = np.ones((128, n // 2), result)
    gpu(wgmma_product(left, right, result, n), a, b, fragments(a, width), c, is_verified=False)
    assert_array_equal(c, expected)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (("int8", "int8", "int32", 40), "for integers 8, 24 or a multiple of 16"),
        ((E4M3, E4M3, "float32", 8, True), "only a matrix of 16-bit values transposed"),
        (("bfloat16", "bfloat16", "float16", 8), "it takes bfloat16 x bfloat16 into float32"),
    ],
)
def test_wgmma_refuses_the_forms_that_the_hardware_lacks(form, message):
    with pytest.raises(tir.TirError, match=message):
        wgmma_product(*form)


def sum_of_blocks(dtype, blocks=3, wait=None):
    """With `wait`, the threads read the sum back after it."""

    @T.prim_func
    def main(A: T.Buffer((blocks, 32), dtype), Sum: T.Buffer(32, dtype)):
        total = T.tensor_map(Sum[0], [32], [], [32])
        with T.device_region(attrs=OWN):
            b = T.launch_thread("blockIdx.x", blocks)
            t = T.launch_thread("threadIdx.x", 32)
            Tile = T.decl_buffer(32, dtype, scope="shared", align=128)
            Tile[t] = A[b, t]
            T.fence_proxy_async()
            T.tvm_storage_sync("shared")
            if t == 0:
                T.tma_store(total, [0], Tile[0], reduce="add")
                T.tma_commit()
                T.tma_wait()
            if wait is not None:
                wait(t)
                A[b, t] = Sum[t]

    return main


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
def test_the_tma_stores_of_several_blocks_add_up(gpu, dtype):
    a, total = small_integers(3, 32, dtype=dtype), numbered(32, dtype=numpy_type(dtype))
    gpu(sum_of_blocks(dtype), a, total, is_verified=dtype == "int32")
    assert_array_equal(total.astype("f4"), a.astype("f4").sum(0) + numbered(32))


@T.macro
def complete_then_sync(t):
    T.tma_wait_complete()
    T.tvm_storage_sync("shared")


@T.macro
def sync_then_complete(t):
    T.tvm_storage_sync("shared")
    T.tma_wait_complete()


@T.macro
def only_sync(t):
    T.tvm_storage_sync("shared")


def test_a_kernel_reads_its_own_tma_store_once_that_is_complete(gpu):
    a, total = numbered(1, 32, dtype="f4"), np.ones(32, "f4")
    gpu(sum_of_blocks("float32", 1, complete_then_sync), a, total)
    assert_array_equal(a[0], numbered(32) + 1)


@pytest.mark.parametrize(("wait", "message"), [(sync_then_complete, "data race"), (only_sync, "may still be writing")])
def test_the_simulator_reports_a_read_of_a_tma_store_that_may_be_incomplete(wait, message):
    with pytest.raises(tir.TirError, match=message):
        tir.build(sum_of_blocks("float32", 1, wait), "cuda-sim")(np.ones((1, 32), "f4"), np.ones(32, "f4"))


def test_tma_adds_only_the_types_that_the_hardware_can():
    with pytest.raises(tir.TirError, match="source of a sum, but got .* float64"):
        sum_of_blocks("float64")
