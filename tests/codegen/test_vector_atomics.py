"""Atomic additions of vectors: what they add, which instructions they become, and what checks them."""

import re

import numpy as np
import pytest

import tir
from tests.support import needs_gpu, numpy_type, parse

VECTORIZED = """
    @T.prim_func
    def main(Out: T.Buffer((2, 8), "{dtype}"), A: T.Buffer((6, 8), "{dtype}")):
        for t in {loop}:
            for v in T.vectorized(8):
                T.atomic_add(Out[t % 2, v], A[t, v])
"""
THREADS = 'T.thread_binding(6, thread="threadIdx.x")'


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_a_vectorized_loop_of_atomics_adds_every_lane(anywhere, dtype):
    a, out = (np.arange(48) % 7).reshape(6, 8).astype(numpy_type(dtype)), np.ones((2, 8), numpy_type(dtype))
    anywhere(parse(VECTORIZED.format(dtype=dtype, loop=anywhere.loop(6))), out, a)
    assert out.tolist() == (1 + a.astype(int).reshape(3, 2, 8).sum(0)).tolist()


@pytest.mark.parametrize(
    ("dtype", "arch", "instructions"),
    [
        ("float32", "sm_90a", ["add.v4.f32"]),
        ("float16", "sm_90a", ["add.noftz.v4.f16x2"]),
        ("float16", "sm_80", ["add.noftz.f16x2"]),
        ("bfloat16", "sm_80", []),
    ],
)
def test_the_widest_instruction_of_the_target_is_used(dtype, arch, instructions):
    source = tir.build(parse(VECTORIZED.format(dtype=dtype, loop=THREADS)), f"cuda-sim -arch={arch}").device_source
    assert {*re.findall(r"atom\.global\.(add\S+(?:v4|x2)\S*)", source.replace('" NOFTZ "', ""))} == {*instructions}


def test_each_way_to_name_the_place_gives_the_old_values(anywhere):
    program = parse(f"""
        @T.prim_func
        def main(A: T.Buffer((5, 4), "float16"), Old: T.Buffer((5, 4), "float16"), X: T.Buffer((4,), "float16")):
            for t in {anywhere.loop(1)}:
                Old[0, 0:4] = T.atomic_add(A[0, 0], X[0:4])
                Old[1, 0:4] = T.atomic_add(A[1, 0:4], 2)
                Old[2, 0:3] = T.atomic_add(T.address_of(A[2, 1]), X[0:3])
                Old[3, 0:2] = T.atomic_add(A.access_ptr("rw", offset=12), X[2:4])
                Old[4, 0:2] = T.atomic_add(A[4, 0:4:2], X[0:2])
    """)
    before = np.arange(20, dtype="float16").reshape(5, 4)
    a, old = before.copy(), np.zeros((5, 4), "float16")
    anywhere(program, a, old, np.array([1, 2, 3, 4], "float16"))
    assert (a - before).tolist() == [[1, 2, 3, 4], [2, 2, 2, 2], [0, 1, 2, 3], [3, 4, 0, 0], [1, 0, 2, 0]]
    assert old.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [9, 10, 11, 0], [12, 13, 0, 0], [16, 18, 0, 0]]


@pytest.mark.parametrize("terms", [(1e-40, 0, 0, 5), (0, 0, 0, 5), (0, -0.0, 0, 0), (0, 0, -0.0, 0)])
def test_subnormals_and_zeros_are_added_exactly(gpu, terms):
    program = parse("""
        @T.prim_func
        def main(A: T.Buffer((4,), "float32"), X: T.Buffer((4,), "float32"), Old: T.Buffer((4,), "float32")):
            for t in T.thread_binding(1, thread="threadIdx.x"):
                Old[0:4] = T.atomic_add(A[0], X[0:4])
    """)
    before, x = np.array([1e-40, 3e-41, -0.0, 2], "float32"), np.array(terms, "float32")
    a, old = before.copy(), np.zeros(4, "float32")
    gpu(program, a, x, old)
    assert (a.tobytes(), old.tobytes()) == ((before + x).tobytes(), before.tobytes())


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_an_unaligned_array_gets_scalar_atomics(target):
    arrays = needs_gpu() if target == "cuda" else np
    module, out = tir.build(parse(VECTORIZED.format(dtype="float32", loop=THREADS)), target), arrays.zeros(18, "f4")
    module(out[1:17].reshape(2, 8), arrays.ones((6, 8), "float32"))
    assert out.tolist() == [0, *[3] * 16, 0]


def test_shared_memory_gets_scalar_atomics_and_its_barriers(gpu):
    program = parse("""
        @T.prim_func
        def main(Out: T.Buffer((4,), "float32")):
            t = T.launch_thread("threadIdx.x", 64)
            Sums = T.decl_buffer((4,), "float32", scope="shared")
            if t < 4:
                Sums[t] = 0
            T.atomic_add(Sums[0], T.Cast("float32x4", T.Ramp(t, 1, 4)))
            if t == 63:
                Out[0:4] = Sums[0:4]
    """)
    gpu(program, out := np.zeros(4, "float32"))
    assert out.tolist() == [2016, 2080, 2144, 2208]


@pytest.mark.parametrize("target", ["llvm", "cuda-sim"])
def test_the_last_lane_is_checked_too(target):
    loop = "range(1)" if target == "llvm" else 'T.thread_binding(1, thread="threadIdx.x")'
    program = parse(f"""
        @T.prim_func
        def main(A: T.Buffer((2, 8), "float32"), At: T.Buffer((1,), "int32")):
            for t in {loop}:
                T.atomic_add(A[0, At[0]], T.Broadcast(T.float32(1), 4))
    """)
    module, a = tir.build(program, target), np.zeros((2, 8), "float32")
    module(a, np.array([4], "int32"))
    with pytest.raises(tir.TirError, match=r"(?s)out of bounds.*T.atomic_add"):
        module(a, np.array([5], "int32"))
    assert a.sum() == 4


def test_a_plain_read_of_any_lane_races_with_the_atomic():
    program = parse("""
        @T.prim_func
        def main(A: T.Buffer((4,), "float32"), Out: T.Buffer((2,), "float32")):
            for b in T.thread_binding(2, thread="blockIdx.x"):
                T.atomic_add(A[0:4], 1)
                Out[b] = A[3]
    """)
    with pytest.raises(tir.TirError, match=r"data race on `A\[3\]`"):
        tir.build(program, "cuda-sim")(np.zeros(4, "float32"), np.zeros(2, "float32"))


def test_a_slice_of_another_length_is_refused():
    with pytest.raises(tir.TirError, match="a value of 2 lanes for a place of 4"):
        parse('@T.prim_func\ndef main(A: T.Buffer((4,), "float32")):\n T.atomic_add(A[0:4], A[0:2])')
