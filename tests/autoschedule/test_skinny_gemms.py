"""Products with few rows, columns or tiles. The operands are small integers, so every order gives the same sum."""

import numpy as np
import pytest

import tir
from tests.support import Runner, numpy_type, parse
from tir.script import T
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.gpu import matmul
from tir.transforms.autoschedule.gpu.gemm_configs import GemmConfig


def product(layout, sizes, dtype, is_ordered=False):
    """`Out += A @ B`, as `np.einsum` takes the layout. A result that is stored twice is added twice."""
    a, b, out = layout.replace("->", ",").split(",")
    total = "float64" if dtype == "float64" else "int32" if "int" in dtype else "float32"

    def at(axes, prefix=""):
        return ", ".join(prefix + axis for axis in axes) + ","

    def term(prefix):
        return f'T.Cast("{total}", A[{at(a, prefix)}]) * T.Cast("{total}", B[{at(b, prefix)}])'

    as_loops = f"Out[{at(out)}] += {term('')}"
    as_block = f"""with T.block("product"):
                {at(out + "k", "v")} = T.axis.remap("{"S" * len(out)}R", [{at(out + "k")}])
                Out[{at(out, "v")}] += {term("v")}"""
    text = f"""
    @T.prim_func
    def main(A: T.Buffer(({at(a.upper())}), dtype), B: T.Buffer(({at(b.upper())}), dtype),
             Out: T.Buffer(({at(out.upper())}), "{total}")):
        for {at(out + "k")} in T.grid({at(out.upper() + "K")}):
            {as_loops if is_ordered else as_block}
    """
    return parse(text, dtype=dtype, **{axis.upper(): size for axis, size in sizes.items()})


def check(run, func, layout, sizes):
    rng, types = np.random.default_rng(0), (numpy_type(each.dtype) for each in func.buffer_map.values())
    shapes = ([sizes[axis] for axis in axes] for axes in layout.replace("->", ",").split(","))
    a, b, out = (rng.integers(-3, 4, shape).astype(dtype) for shape, dtype in zip(shapes, types, strict=True))
    expected = out + np.einsum(layout, a.astype("float64"), b.astype("float64"))
    run(a, b, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(
    ("layout", "sizes", "dtype", "is_ordered", "rules"),
    [
        ("mk,nk->mn", {"m": 4, "n": 37, "k": 1032}, "bfloat16", False, ["gemv"]),
        ("mk,nk->mn", {"m": 7, "n": 530, "k": 1028}, "float32", False, ["gemv"]),
        ("mk,nk->mn", {"m": 5, "n": 531, "k": 1027}, "int8", False, ["gemv"]),
        ("mk,nk->mn", {"m": 700, "n": 3, "k": 3}, "float32", False, ["gemv"]),
        ("mk,kn->mn", {"m": 16, "n": 132, "k": 520}, "float32", False, ["gemv"]),
        ("mk,kn->mn", {"m": 50, "n": 3, "k": 300}, "float16", False, ["gemv", "transpose"]),
        ("hmik,hnk->hmin", {"h": 3, "m": 2, "i": 2, "n": 20, "k": 64}, "float64", False, ["gemv"]),
        ("mk,nk->mn", {"m": 3, "n": 70, "k": 200}, "float32", True, ["gemv"]),
        ("mk,nk->mn", {"m": 9, "n": 130, "k": 512}, "float64", False, ["matmul", "reduction"]),
        ("hmk,hkn->hmn", {"h": 2, "m": 40, "n": 35, "k": 1001}, "float32", False, ["matmul", "reduction"]),
        ("mk,nk->mn", {"m": 5, "n": 6, "k": 4100}, "float32", False, ["gemv"]),
        ("mk,kn->mn", {"m": 40, "n": 35, "k": 1001}, "float32", True, ["matmul"]),
        ("mk,nk->mn", {"m": 2, "n": 136, "k": 128}, "float16", True, ["matmul"]),
        ("mk,kn->mn", {"m": 3, "n": 136, "k": 128}, "bfloat16", False, ["matmul"]),
    ],
    ids=str,
)
def test_each_kind_is_right_and_gets_its_rule(target, layout, sizes, dtype, is_ordered, rules):
    func = product(layout, sizes, dtype, is_ordered)
    check(run := Runner(target).build(func), func, layout, sizes)
    assert target == "cuda" or sorted(set(run.rules.values())) == rules


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(("sides", "layout"), [((32, 128), "hmk,hkn->hmn"), ((128, 64), "hkm,hnk->hmn")], ids=str)
def test_oblong_tiles_with_a_part_of_k_that_is_empty(monkeypatch, target, sides, layout):
    config = GemmConfig(*sides, 16, 128, 2, splits=3, uses_tensor_cores=False)
    monkeypatch.setattr(matmul, "best_configs", lambda *_: [Candidate(config)])
    sizes = {"h": 1, "m": 36, "n": 132, "k": 20}
    func = product(layout, sizes, "float32")
    check(Runner(target).build(func), func, layout, sizes)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_the_long_side_may_be_symbolic(target):
    func = product("mk,nk->mn", {"m": 3, "n": T.int32(), "k": 96}, "float32")
    run = Runner(target).build(func)
    for n in (0, 1, 131):
        check(run, func, "mk,nk->mn", {"m": 3, "n": n, "k": 96})


@pytest.mark.parametrize(
    ("layout", "sizes", "rules"),
    [
        ("hmk,hkn->hmn", {"h": T.int32(), "m": 16, "n": 256, "k": 1024}, {"matmul"}),
        ("mk,kn->mn", {"m": 4096, "n": 4, "k": T.int32()}, {"gemv"}),
    ],
    ids=["batch", "k"],
)
def test_a_symbolic_size_adds_no_step_that_would_multiply_the_kernels(layout, sizes, rules):
    assert set(tir.build(product(layout, sizes, "float32"), "cuda-sim").rules.values()) == rules
