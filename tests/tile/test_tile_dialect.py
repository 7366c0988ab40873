"""What a body means under `tir.tile`, and the names of its `T`, in the interpreter."""

import importlib
import pickle

import numpy as np
import pytest

import tir
import tir.tile as tilelang
import tir.tile.language as T
from tests.support import assert_round_trips


def result_of(func, *inputs):
    assert_round_trips(func)
    buffer = func.buffers[-1]
    tir.interpret(func, *inputs, out := np.zeros([int(size) for size in buffer.shape], buffer.dtype.numpy))
    return out.tolist()


def test_python_values_stay_python_values_and_names_may_be_rebound():
    @T.prim_func
    def main(Out: T.Tensor((8,), T.int32)):
        n = 2
        if T.ceildiv(8, n) == 4:
            sizes = [n]
        same = sizes
        while n < 8:
            n *= 2
            sizes += [n]
        with T.Kernel(1, threads=1) as bx:
            local = T.alloc_local(same[-1], T.int32)
            x = bx + 7
            x = T.cast(x, T.float32) / 2
            Out[0] = x * 2
            for i in T.serial(2):
                for i in T.serial(3, 0, -1):
                    last = "python"
                    local[i] = i
                Out[-1 - i] = local[i + 1]
            Out[1] = (bx + 7) / 2 + len(last)
            Out[2] = T.uint32(bx) < bx + 1
            Out[-5] = 2 ** local[3]

    assert result_of(main) == [7, 9, 1, 8, 0, 0, 2, 1]


def test_a_variable_starts_at_zero_and_a_macro_takes_elements_by_value_or_by_reference():
    @T.macro
    def exchange(Out, old, place: T.Ref):
        Out[0] = 5
        place = old
        return place + 1

    @T.prim_func
    def main(Out: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            total = T.alloc_var(T.int32)
            for i in range(4):
                total += i
            Out[0] = total
            Out[2] = exchange(Out, Out[0], Out[1])
            T.clear(total)
            Out[3] = total - 1

    assert result_of(main) == [5, 6, 7, -1]


@pytest.mark.parametrize("first", [0, T.int32(0) + T.dynamic("n")], ids=["python", "symbolic"])
def test_a_sum_that_a_loop_would_lose_is_refused(first):
    with pytest.raises(tir.TirError, match=r"`total` is immutable.*\n.*A\[0\] = total\n.*\n.*T.alloc_var"):

        @T.prim_func
        def main(A: T.Tensor((T.dynamic("n"),), "int32")):
            total = first
            with T.Kernel(1, threads=1):
                for i in range(4):
                    total = total + A[i]
                A[0] = total


def test_types_are_strings_that_cast():
    assert T.float == T.dtype(float) == "float32" and T.float8_e4m3 == T.fp8.determine_fp8_type() == "float8_e4m3fn"
    assert (T.half.bits, T.int8x4.bytes, f"{T.uint}", {"bfloat16": 1}[T.bfloat16]) == (16, 4, "uint32", 1)
    assert T.float16(1.5).dtype == pickle.loads(pickle.dumps(T.float16)) == "float16"
    with pytest.raises(tir.TirError, match="did you mean `T.alloc_shared`"):
        T.alloc_shard  # noqa: B018


def test_threads_bind_shuffle_and_add_atomically():
    @T.prim_func
    def main(A: T.Tensor((32, 4), T.int8), Out: T.Tensor((8,), T.float32)):
        with T.Kernel(1, threads=32):
            tx = T.thread_binding(0, 32, thread="threadIdx.x")
            dot, ones = T.alloc_local(1, T.int32), T.alloc_local(4, T.float32)
            T.clear(dot)
            T.fill(ones, 1)
            T.dp4a(A[tx, 0], A[tx, 0], dot[0])
            total = T.warp_reduce_sum(dot[0])
            T.atomic_addx4(Out[4], ones[0])
            T.atomic_add(Out[1], T.any_of(A[tx, 1:3]), memory_order="acq_rel")
            for first in T.thread_binding(1, "threadIdx.x"):
                Out[first] = total
                Out[2] = T.max(T.reinterpret(T.uint32(0x7FC00000) + tx, T.float32), T.clamp(tx + 9.0, 0, 2))

    a = np.zeros((32, 4), "int8")
    a[3], a[7, 0] = [1, 2, 3, 4], 2
    assert result_of(main, a) == [34, 1, 2, 0, 32, 32, 32, 32]


def test_submodules_import_and_what_is_missing_refuses_by_name():
    for name in ("carver.arch", "contrib.nvcc", "language.fp8", "layout", "math", "tvm.tirx", "utils.tensor", "env"):
        importlib.import_module(f"tir.tile.{name}")
    from tir.tile.carver.template import MatmulTemplate

    with pytest.raises(tir.TirError, match="tir has no `carver.template.MatmulTemplate`"):
        MatmulTemplate(M=1)
    assert tilelang.math.next_power_of_2(33) == 64 and tilelang.carver.arch.driver.get_num_sms() > 0
    assert tilelang.contrib.nvcc.get_target_compute_version("cuda -arch=sm_86") == "8.6"
    assert callable(tilelang.jit) and tilelang.tvm.DataType("int8").bits == 8


def test_the_types_and_sizes_of_buffers_are_tilelangs():
    @T.prim_func
    def main(A: T.Tensor((3,), "float8_e4m3"), Out: T.Tensor((6,), T.int32)):
        with T.Kernel(2, threads=1):
            Out[0] = A.dtype == "float8_e4m3" and A.dtype != "float16" and A.dtype in {"float8_e4m3fn"}
            Out[1] = Out.dtype(2.5) * Out.dtype.itemsize + A.shape[0].value
            Out[2], Out[3], Out[4] = T.index_to_coordinates(Out[1], (2, 2, 4))
            Out[5] = T.align_up(Out[1], T.get_block_extent())

    assert result_of(main, np.zeros(3, T.float8_e4m3.dtype.numpy)) == [1, 11, 1, 0, 3, 12]


def test_tiles_are_transposed_scanned_and_updated_atomically_and_a_parallel_loop_may_continue(anywhere):
    @T.prim_func
    def main(A: T.Tensor((4, 8), T.int32), Out: T.Tensor((8, 4), T.int32)):
        with T.Kernel(1, threads=32):
            tile, turned = T.alloc_shared((4, 8), T.int32), T.alloc_shared((8, 4), T.int32)
            T.async_copy(A, tile)
            T.cummax(tile, dim=1, reverse=True)
            T.transpose(tile, turned)
            for i, j in T.Parallel(8, 4):
                if i == j:
                    continue
                turned[i, j] -= 50
            T.atomic_max(Out, turned)
            T.sync_threads()
            T.atomic_add(Out, 1)

    a = np.random.default_rng(0).integers(100, size=(4, 8), dtype="int32")
    anywhere(main, a, out := np.full((8, 4), 20, "int32"))
    maxima = np.maximum.accumulate(a[:, ::-1], axis=1)[:, ::-1].T
    np.testing.assert_array_equal(out, np.maximum(maxima - 50 * (1 - np.eye(8, 4)), 20) + 1)


def test_a_continue_in_a_pipelined_loop_becomes_a_branch():
    @T.prim_func
    def main(Out: T.Tensor((6,), T.int32)):
        with T.Kernel(1, threads=1):
            for k in T.Pipelined(6, num_stages=2):
                if k == 1:
                    continue
                if k < 4:
                    Out[k] = 1
                else:
                    Out[k] = 2
                    continue
                Out[k] += 10

    assert not main.contains(tir.ir.Continue)
    assert result_of(main) == [11, 0, 11, 11, 2, 2]


def test_a_macro_takes_a_variable_by_value_unless_it_asks_for_a_reference():
    @T.macro
    def doubled(x, total: T.Ref):
        x *= 2
        total += x
        return x

    @T.prim_func
    def main(Out: T.Tensor((4,), T.int32)):
        with T.Kernel(1, threads=1):
            x, total = T.alloc_var(T.float32, 1.25), T.alloc_var(T.float32)
            y = doubled(x, total)
            Out[0], Out[1], Out[2], Out[3] = x * 4, total * 4, T.round(y), T.round(y, "ties-away-from-zero")

    assert result_of(main) == [5, 10, 2, 3]


def test_reinterpret_takes_a_slice_before_its_type():
    @T.prim_func
    def main(A: T.Tensor((4,), "float32"), B: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            B[0:4] = T.reinterpret(A[0:4], "int32x4")

    tir.interpret(main, a := np.arange(4, dtype="float32"), b := np.zeros(4, "int32"))
    assert b.tolist() == a.view("int32").tolist()
