"""int4, uint4 and float4_e2m1fn as storage on every target, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tir
from tests.codegen.test_float8 import assert_same
from tests.support import needs_gpu, numpy_type, parse
from tir.script import T

FLOAT4 = "float4_e2m1fn"
TYPES = ["int4", "uint4", FLOAT4]
CODES = np.arange(64, dtype="uint8") * 7 % 16


def packed(codes):
    return codes.view("uint8")[..., ::2] & 15 | codes.view("uint8")[..., 1::2] << 4


def rounded(floats, dtype):
    """ml_dtypes wraps where tir saturates, and has no rule for NaN."""
    if dtype == FLOAT4:
        return np.nan_to_num(floats, nan=6).astype(numpy_type(dtype))
    limits = ml_dtypes.iinfo(numpy_type(dtype))
    return np.nan_to_num(floats).clip(limits.min, limits.max).astype("int8").astype(numpy_type(dtype))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_value_is_loaded_cast_and_stored_alone_and_in_vectors(anywhere, dtype):
    program = parse(f"""
        @T.prim_func
        def main(
            A: T.Buffer(64, "{dtype}"), Floats: T.Buffer(64, "float32"), Wide: T.Buffer((2, 64), "float32"),
            Out: T.Buffer((4, 64), "{dtype}"),
        ):
            for i in {anywhere.loop(64)}:
                Wide[0, i] = A[i]
                Out[0, i] = Floats[i]
                Out[1, i] = T.Select(i % 2 == 1, T.Cast("{dtype}", i - 40), A[i])
                if i < 16:
                    Wide[1, i * 4 : i * 4 + 4] = T.Cast("float32x4", A[i * 4 : i * 4 + 4])
                    Out[2, i * 4 : i * 4 + 4] = T.Cast("{dtype}x4", Floats[i * 4 : i * 4 + 4])
                if i < 20:
                    Out[3, i * 3 + 1 : i * 3 + 4] = A[i * 3 : i * 3 + 3]
    """)
    values, floats = CODES.view(numpy_type(dtype)), np.arange(-28, 36, dtype="f4") / 4
    floats[:6] = np.nan, np.inf, -np.inf, 1e9, -0.0, 0.26
    wide, out = np.zeros((2, 64), "f4"), np.full((4, 32), 0xFF, "uint8")
    anywhere(program, packed(CODES), floats, wide, out, is_verified=dtype == "int4")
    assert_same(wide, np.stack([values.astype("f4")] * 2))
    integers = np.arange(64) - 40
    integers = rounded(integers.astype("f4"), dtype).view("uint8") if dtype == FLOAT4 else integers.astype("uint8")
    narrow = rounded(floats, dtype).view("uint8")
    shifted = np.array([15, *CODES[:60], 15, 15, 15], "uint8")
    assert_array_equal(out, packed(np.stack([narrow, np.where(np.arange(64) % 2, integers, CODES), narrow, shifted])))


def test_tables_views_and_reinterpreting_have_the_low_half_first(anywhere):
    program = parse(f"""
        @T.prim_func
        def main(Words: T.Buffer(8, "uint32"), Out: T.Buffer((4, 8), "int64")):
            Codes = T.decl_buffer(64, "uint4", data=Words.data)
            Pairs = T.decl_buffer(32, "int4x2", data=Words.data)
            for i in {anywhere.loop(8)}:
                Table = T.const_buffer([-8, 7, 0, -1, 1, 2, 3, 4, 5, 6, -2, -3, -4, -5, -6, -7, 5], (17,), "int4")
                Out[0, i] = Table[Codes[i]]
                Out[1, i] = T.Shuffle([T.reinterpret("int4x8", Words[i])], [5])
                Out[2, i] = T.reinterpret("uint8", T.Shuffle([Codes[i], T.uint4(9)], [0, 1]))
                Out[3, i] = T.Shuffle([Pairs[i]], [1])
    """)
    anywhere(program, packed(CODES).view("uint32"), out := np.zeros((4, 8), "int64"))
    table = np.array([-8, 7, 0, -1, 1, 2, 3, 4, 5, 6, -2, -3, -4, -5, -6, -7])
    signed = CODES.view(ml_dtypes.int4).astype("int8")
    assert_array_equal(out, [table[CODES[:8]], signed[5::8], CODES[:8] + 0x90, signed[1:16:2]])


def test_threads_share_the_bytes_of_shared_memory_and_each_has_its_own_local_ones(gpu):
    @T.prim_func
    def main(A: T.Buffer(64, "int4")):
        for t in T.thread_binding(64, thread="threadIdx.x"):
            Tile, Own = T.decl_buffer(64, "int4", scope="shared"), T.decl_buffer(3, "int4", scope="local")
            Tile[t] = A[t]
            for j in range(3):
                Own[j] = Tile[(t + j) % 64]
            A[t] = Own[t % 3]

    gpu(main, a := packed(CODES))
    assert_array_equal(a, packed(CODES[(np.arange(64) + np.arange(64) % 3) % 64]))
    assert "Tile[32]" in tir.build(main, "cuda-sim").device_source


def negation(dtype):
    @T.prim_func
    def main(a: T.handle, b: T.handle):
        m, n = T.int32(), T.int32()
        A, B = T.match_buffer(a, (m, n), dtype), T.match_buffer(b, (m, n), dtype)
        for i, j in T.grid(m, n):
            B[i, j] = -T.Cast("float32", A[i, j])

    return main


@pytest.mark.parametrize("target", ["llvm", "cuda-sim", "cuda"])
def test_torch_tensors_come_packed_with_the_last_axis_halved(target):
    torch = pytest.importorskip("torch")
    if target == "cuda":
        needs_gpu()
    module = tir.build(negation(FLOAT4), target)
    a = torch.from_numpy(packed(CODES[:60]).reshape(5, 6)).to("cuda" if target == "cuda" else "cpu")
    for dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        module(a.view(dtype), (b := torch.zeros_like(a)).view(dtype))
        assert torch.equal(b, a ^ 0x88)


def test_a_vectorized_copy_moves_plain_bytes():
    @T.prim_func
    def main(A: T.Buffer(1024, "uint4"), B: T.Buffer(1024, "uint4")):
        for t in T.thread_binding(32, thread="threadIdx.x"):
            for j in T.vectorized(32):
                B[t * 32 + j] = A[t * 32 + j]

    source = tir.build(main, "cuda-sim").device_source
    assert "load_vector<16>" in source
    assert "nibble" not in source


def test_the_threads_of_a_parallel_loop_keep_each_others_halves():
    @T.prim_func
    def main(A: T.Buffer((4096, 2), "uint4")):
        for half in T.parallel(2):
            for i in range(4096):
                A[i, half] = i + half

    module = tir.build(main)
    assert "T.store_nibble" in (text := tir.lower(main).script()) and "T.bool(True))" in text
    module(a := np.zeros((4096, 1), "uint8"))
    assert_array_equal(a, packed((np.arange(4096)[:, None] + [0, 1]).astype("uint8")))


def test_an_array_with_one_value_to_a_byte_is_refused(cpu):
    with pytest.raises(tir.TirError, match="packed two to a byte as uint8 .* but got an int4 array"):
        cpu(negation("int4"), np.zeros((2, 2), ml_dtypes.int4), np.zeros((2, 1), "int8"))


def test_a_view_as_bytes_ends_where_the_packed_array_does():
    @T.prim_func
    def main(A: T.Buffer(8, "int4"), i: T.int32):
        Bytes = T.decl_buffer(8, "uint8", data=A.data)
        Bytes[i] = 1

    with pytest.raises(tir.TirError, match="out of bounds for the memory of `A`, of size 4"):
        tir.build(main)(np.zeros(4, "uint8"), 4)


@pytest.mark.parametrize(
    ("shape", "line", "message"),
    [
        (4, "A[0] = A[1] + A[2]", "int4 is only for storage"),
        (3, "A[0] = A[1]", "even last axis"),
        (4, "B = T.decl_buffer(2, 'int4', data=T.address_of(A[1])); B[0] = A[0]", "middle of a byte"),
    ],
)
def test_what_packed_storage_cannot_do_is_refused(shape, line, message):
    with pytest.raises(tir.TirError, match=message):
        tir.build(parse(f"@T.prim_func\ndef main(A: T.Buffer({shape}, 'int4')):\n    {line}"))
