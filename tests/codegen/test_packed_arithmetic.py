"""The instructions that work on several narrow values at once give what one value at a time does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tir
from tests.codegen.test_float8 import assert_same
from tests.support import Runner, numpy_type, parse

CASES = {
    "a + b": np.add,
    "a - b": np.subtract,
    "a * b": np.multiply,
    "T.max(a, b)": lambda a, b: np.where(a > b, a, b),
    "T.min(a, b)": lambda a, b: np.where(a < b, a, b),
    "-a": lambda a, b: -a,
    "T.abs(a)": lambda a, b: np.abs(a),
    "a * b + a": lambda a, b: a * b + a,  # An FMA would round only once.
    "a * 3": lambda a, b: a * a.dtype.type(3),
}


def on_pairs(dtype):
    stores = "; ".join(f"Out[{row}, at : at + 2] = {text}" for row, text in enumerate(CASES))
    return parse(f"""
        @T.prim_func
        def main(A: T.Buffer(4096, "{dtype}"), B: T.Buffer(4096, "{dtype}"), Out: T.Buffer((9, 4096), "{dtype}")):
            for block in T.thread_binding(4, thread="blockIdx.x"):
                for t in T.thread_binding(512, thread="threadIdx.x"):
                    at = (block * 512 + t) * 2
                    a, b = A[at : at + 2], B[at : at + 2]
                    {stores}
    """)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pairs_of_halves_round_as_float32_and_a_cast_do(gpu, dtype):
    bits = np.random.default_rng(0).integers(0, 1 << 16, 64).astype("uint16")
    bits[:16] &= 0x807F  # Subnormals.
    values = bits.view(numpy_type(dtype))
    values[16:26] = 0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.333, 2.997, 0.5
    a, b = (np.ascontiguousarray(each).ravel() for each in np.meshgrid(values, values))
    gpu(on_pairs(dtype), a, b, out := np.zeros((len(CASES), 4096), a.dtype), is_verified=dtype == "float16")
    with np.errstate(all="ignore"):
        for row, operation in zip(out, CASES.values(), strict=True):
            assert_same(row, operation(a, b))


@pytest.mark.parametrize(
    ("dtype", "arch", "present", "absent"),
    [
        ("float16", "sm_75", "add.rn.f16x2", "(to_float("),
        ("bfloat16", "sm_75", "to_bfloat(", "bf16x2"),
        ("bfloat16", "sm_80", "fma.rn.bf16x2", "set.gt"),
    ],
)
def test_an_architecture_pairs_what_it_has_instructions_for(dtype, arch, present, absent):
    source = tir.build(on_pairs(dtype), f"cuda-sim -arch={arch}").device_source
    assert present in source
    assert absent not in source
    Runner(f"cuda -arch={arch}").build(on_pairs(dtype), is_verified=False)


def test_dp4a_is_one_instruction_for_each_pair_of_signs(anywhere):
    signs = [(a, b) for a in ("int8x4", "uint8x4") for b in ("int8x4", "uint8x4")]
    stores = "; ".join(
        f"Out[{row}, i] = T.dp4a(T.reinterpret('{a}', A[i]), T.reinterpret('{b}', A[31 - i]), A[i])"
        for row, (a, b) in enumerate(signs)
    )
    program = parse(f"""
        @T.prim_func
        def main(A: T.Buffer(32, "int32"), Out: T.Buffer((4, 32), "int32")):
            for i in {anywhere.loop(32)}:
                {stores}
    """)
    words = np.random.default_rng(0).integers(-(2**31), 2**31, 32).astype("int32")
    if anywhere.target == "cuda-sim":
        assert tir.build(program, "cuda-sim").device_source.count('"dp4a.') == 4
    anywhere(program, words, out := np.zeros((4, 32), "int32"))
    for row, (a, b) in zip(out, signs, strict=True):
        left, right = (words.view(each[:-2]).reshape(32, 4).astype("int32") for each in (a, b))
        assert_array_equal(row, (left * right[::-1]).sum(1, dtype="int32") + words)
