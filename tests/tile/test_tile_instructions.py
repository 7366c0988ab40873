"""The parts of `tir.tile` that stand for GPU instructions or raw pointers."""

import numpy as np
import pytest

import tir.tile as tilelang
import tir.tile.language as T
from tir.tile.cuda.intrinsics.macro.mma_macro_generator import TensorCoreIntrinEmitter


@pytest.mark.parametrize(
    ("dtype", "accumulator", "a_transposed", "b_transposed"),
    [("float16", "float32", True, False), ("int8", "int32", False, True)],
)
def test_the_emitter_multiplies(gpu, dtype, accumulator, a_transposed, b_transposed):
    emitter = TensorCoreIntrinEmitter(dtype, dtype, accumulator, a_transposed, b_transposed, 2, 1, 16, 32)

    @T.prim_func
    def main(A: T.Tensor((32, 32), dtype), B: T.Tensor((32, 32), dtype), C: T.Tensor((32, 32), accumulator)):
        with T.Kernel(1, threads=emitter.threads):
            a, b = T.alloc_shared((32, 32), dtype), T.alloc_shared((32, 32), dtype)
            a_local = T.alloc_local(emitter.local_size_a, dtype)
            b_local = T.alloc_local(2 * emitter.local_size_b, dtype)
            c_local = T.alloc_local(2 * emitter.local_size_out, accumulator)
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c_local)
            for ki in T.serial(32 // emitter.micro_size_k):
                emitter.ldmatrix_a(a_local, a, ki)
                emitter.ldmatrix_b(b_local, b, ki)
                emitter.mma(a_local, b_local, c_local)
            emitter.stmatrix(c_local, C)

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 32, 32))
    stored = [
        (each.T if flips else each).astype(dtype, order="C") for each, flips in ((a, a_transposed), (b, b_transposed))
    ]
    gpu(main, *stored, c := np.zeros((32, 32), accumulator))
    np.testing.assert_array_equal(c, a @ b)


def test_an_asynchronous_copy_gives_zeros_outside_its_tensor_and_its_predicate(gpu):
    @T.prim_func
    def main(A: T.Tensor((3, 4), "float32"), B: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=4):
            tile, tx = T.alloc_shared((4, 4), "float32"), T.get_thread_binding()
            T.ptx_cp_async(T.access_ptr(tile[tx, 0], "w", 4), T.access_ptr(A[tx, 0], "r", 4), 4, tx != 1)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(tile, B)

    gpu(main, np.ones((3, 4), "float32"), b := np.full((4, 4), 7, "float32"))
    assert b.sum(1).tolist() == [4, 0, 4, 0]


def test_each_thread_draws_the_words_of_its_own_philox_sequence(anywhere):
    @T.prim_func
    def main(Drawn: T.Tensor((2, 8), "uint32"), Words: T.Tensor((2, 8), "uint32")):
        with T.Kernel(2, threads=1) as bx:
            T.rng_init(42, off=3)
            for i in range(3, 8):
                Drawn[bx, i] = T.rng_rand()
            for counter in (0, 1):
                Words[bx, counter * 4 : counter * 4 + 4] = T.philox(42, counter, bx)

    anywhere(main, *(both := np.zeros((2, 2, 8), "uint32")))
    np.testing.assert_array_equal(both[0, :, 3:], both[1, :, 3:])


def test_a_table_of_addresses_gives_tensors():
    @tilelang.jit(target="llvm")
    def gather(Table, Last: T.ptr):
        n = T.const("n")
        Table: T.Tensor((n,), T.ptr)
        Last = T.make_tensor(Last, (n,), T.int32)
        with T.Kernel(n, threads=1) as bx:
            Last[bx] = T.make_tensor(Table[bx], (4,), T.int32)[-1]

    rows, last = [np.arange(4, dtype="int32") + 10 * at for at in range(2)], np.zeros(2, "int32")
    gather(np.array([row.ctypes.data for row in rows]), last)
    assert last.tolist() == [3, 13]


def test_votes_wide_accesses_and_cudas_own_functions(gpu):
    @T.prim_func
    def main(A: T.Tensor((32, 4), "float32"), B: T.Tensor((32, 4), "float32"), Out: T.Tensor((32, 5), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            T.stg128(B[tx, 0:4], T.ldg128(A[tx, 0], tx < 30), tx > 0)
            Out[tx, 0] = T.__ffs(T.ballot(tx > 4)) + T.any_sync(tx == 3) + T.all_sync(tx == 3)
            Out[tx, 1] = T.syncthreads_and(tx < 32) * 2 + T.syncthreads_and(tx)
            Out[tx, 2] = T.call_extern("int32", "__shfl_xor_sync", 0xFFFFFFFF, tx, 1)
            Out[tx, 3] = T.shuffle_elect(0)
            Out[tx, 4] = T.ieee_fmaf(T.__ldg(A[tx, 0]), 2.0, T.ieee_fdiv(A[0, 2], 2.0, "rn"))

    a, lanes = np.arange(128, dtype="float32").reshape(32, 4), np.arange(32)
    gpu(main, a, b := np.full((32, 4), -1, "float32"), out := np.zeros((32, 5), "int32"))
    assert b[:, 3].tolist() == [-1, *a[1:30, 3], 0, 0]
    np.testing.assert_array_equal(out.T, np.broadcast_arrays(7, 2, lanes ^ 1, lanes == 0, lanes * 8 + 1))


def test_random_floats_have_their_distributions(anywhere):
    @T.prim_func
    def main(Out: T.Tensor((2, 1024), "float32")):
        with T.Kernel(1, threads=1024):
            T.rng_init(3)
            Out[0, T.get_thread_binding()] = T.rng_rand_float()
            Out[1, T.get_thread_binding()] = T.rng_rand_float(dist="normal")

    anywhere(main, out := np.zeros((2, 1024), "float32"))
    np.testing.assert_allclose([out.mean(1), out.var(1)], [[0.5, 0], [1 / 12, 1]], atol=0.1)
