"""Imported CUDA C++ and inline PTX."""

import numpy as np
import pytest

import tir
from tests.support import Runner, parse

pytest.importorskip("cupy")

SOURCE = """#include <cuda_fp16.h>
#define t 3
template <class From, class To> __device__ void widen(const From* from, To* to, int count) {
  for (uint at = 0; at < count; ++at) to[at] = from[at] * t;
}
__device__ half minimum(half a, int8_t b) { a += b; return a < b ? a : half(b); }
"""
IMPORTING = """
    @I.ir_module
    class Module:
        @T.prim_func(private=True)
        def least(a: T.float16) -> T.float16:
            T.import_source(source)
            return T.call_extern("float16", "minimum", a, T.int8(50))

        @T.prim_func
        def main(A: T.Buffer((64,), "int8"), Out: T.Buffer((64,), "float16")):
            t = T.launch_thread("threadIdx.x", 32)
            Tile = T.decl_buffer((64,), "float16", scope="shared")
            Own = T.decl_buffer((2,), "float16", scope="local")
            T.call_extern("int32", "widen", A.access_ptr("r", offset=2 * t), T.address_of(Tile[2 * t]), 2)
            T.call_extern("void", "widen<half>", T.address_of(Tile[62 - 2 * t]), Own, 2)
            for i in range(2):
                Out[2 * t + i] = Module.least(Own[i])
"""
INLINE = """
    @T.prim_func
    def main(A: T.Buffer((32, 4), "float16"), Out: T.Buffer((32, 3), "int32")):
        t = T.launch_thread("threadIdx.x", 32)
        Tile = T.decl_buffer((32,), "int32", scope="shared")
        A[t, 0:4] = T.inline_pure_ptx("float16x4", "add.f16x2 %0, %2, %3; mov.b32 %1, %2;", A[t, 0:4])
        T.inline_ptx("void", ptx, T.address_of(Tile[t]), T.int8(-3), t < 5)
        Out[t, 0] = Tile[31 - t]
        Out[t, 1] = T.inline_ptx("int32", "mov.u32 %0, %laneid;")
        T.inline_ptx("void", "st.b32 [%0], %1;", T.address_of(Out[t, 2]), 7)
"""
STORE = ".reg .s32 sum; add.s32 sum, %1, %2; st.shared.b32 [%0], sum;"


def test_imported_templates_take_typed_pointers_to_each_memory():
    a, out = np.arange(-32, 32, dtype="int8"), np.zeros(64, "float16")
    program = parse(IMPORTING, source=SOURCE)
    assert "__syncthreads" in tir.build(program, "cuda").device_source
    Runner("cuda")(program, a, out)
    assert out.tolist() == np.minimum(a.reshape(32, 2)[::-1].ravel().astype(int) * 9 + 50, 50).tolist()


def test_inline_ptx_takes_vectors_narrow_integers_and_pointers():
    a, out = np.arange(128, dtype="float16").reshape(32, 4), np.zeros((32, 3), "int32")
    expected = np.hstack([a[:, :2] + a[:, 2:], a[:, :2]])
    Runner("cuda")(parse(INLINE, ptx=STORE), a, out)
    assert a.tolist() == expected.tolist()
    assert out.tolist() == [[-3 + (31 - t < 5), t, 7] for t in range(32)]


@pytest.mark.parametrize("target", ["interpret", "llvm", "cuda-sim"])
@pytest.mark.parametrize(
    ("call", "name"),
    [('T.call_extern("int32", "rand")', "rand"), ('T.inline_ptx("int32", "mov.u32 %0, 4;")', "T.inline_ptx")],
)
def test_what_has_no_gpu_refuses_them_by_name_at_their_line(target, call, name):
    program = parse(f"""
        @T.prim_func
        def main(A: T.Buffer((1,), "int32")):
            T.import_source("__device__ int rand() {{ return 4; }}")
            for i in {Runner(target).loop(1)}:
                A[i] = {call}
    """)
    with pytest.raises(tir.TirError, match=rf"(?s){name}.*\| A\[i\] = "):
        Runner(target)(program, np.zeros(1, "int32"))


def test_errors_of_nvrtc_show_the_users_text():
    with pytest.raises(tir.TirError, match=r'(?s)imported source, line 4: .*"form".*to\[at\] = form.*\| T.call_extern'):
        tir.build(parse(IMPORTING, source=SOURCE.replace("= from", "= form")), "cuda")
    with pytest.raises(tir.TirError, match=r'(?s)inline PTX:\n  .reg .s32 sum; ad.s32.*\| T.inline_ptx\("void", ptx'):
        tir.build(parse(INLINE, ptx=STORE.replace("add", "ad")), "cuda")
    with pytest.raises(tir.TirError, match="uses %3, but its result and operands make 3 registers"):
        parse(INLINE, ptx="mov.b32 %3, 0;")
