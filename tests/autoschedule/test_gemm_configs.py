"""Every tiling, pipeline and epilogue of a GEMM gives the same results. The operands are small integers."""

import numpy as np
import pytest

import tir
from tests.support import Runner, parse
from tests.tile.programs import integers
from tir.ir.target import DEFAULT_GPU
from tir.transforms.autoschedule.choices import Candidate
from tir.transforms.autoschedule.gpu import matmul
from tir.transforms.autoschedule.gpu.gemm_configs import EpilogueShape, GemmConfig, GemmShape, best_configs

DEFERRED = {"is_persistent": True, "is_staged": True}
# What follows `y = A @ B.T`, which is rounded to float16, and the same in NumPy.
EPILOGUES = {
    "copy": ("Out[i, j] = y", lambda y, out, columns, rows: y),
    "bias": ("Out[i, j] = y + Columns[j]", lambda y, out, columns, rows: y + columns),
    "in place": (
        "Out[i, j] = T.max(y * Rows[i] + Out[i, j], T.floor(Columns[j] / 2))",
        lambda y, out, columns, rows: np.maximum(y * rows[:, None] + out, np.floor(columns / 2)),
    ),
}


def gemm(m, n, k, epilogue, dtype):
    return parse(f"""
    @T.prim_func
    def main(A: T.Buffer(({m}, {k}), "{dtype}"), B: T.Buffer(({n}, {k}), "{dtype}"),
             Out: T.Buffer(({m}, {n}), "float16"), Columns: T.Buffer(({n},), "float16"),
             Rows: T.Buffer(({m},), "float16")):
        Sum = T.alloc_buffer(({m}, {n}), "float32")
        for i, j, k in T.grid({m}, {n}, {k}):
            with T.block("sum"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    Sum[vi, vj] = 0
                Sum[vi, vj] += T.Cast("float32", A[vi, vk]) * T.Cast("float32", B[vj, vk])
        for i, j in T.grid({m}, {n}):
            y = T.Cast("float16", Sum[i, j])
            {EPILOGUES[epilogue][0]}
    """)


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(
    ("epilogue", "sizes", "config"),
    [
        ("copy", (200, 136, 136), GemmConfig(64, 64, 64, 128, 3, cluster=(2, 1), **DEFERRED)),
        ("copy", (200, 135, 72), GemmConfig(64, 64, 64, 128, 3, **DEFERRED)),
        ("bias", (130, 200, 264), GemmConfig(128, 96, 64, 256, 3, splits=2, is_staged=True)),
        ("bias", (200, 72, 72), GemmConfig(192, 48, 64, 384, 3)),
        ("in place", (200, 200, 8), GemmConfig(64, 128, 64, 128, 3, cluster=(1, 2), **DEFERRED)),
        ("in place", (72, 200, 328), GemmConfig(64, 32, 64, 128, 3, is_swapped=True, **DEFERRED)),
        ("in place", (72, 135, 72), GemmConfig(64, 64, 64, 128, 3, is_staged=True)),
        ("in place", (72, 136, 40), GemmConfig(32, 64, 32, 128, 3, uses_tensor_cores=False, **DEFERRED)),
    ],
    ids=str,
)
def test_each_result_is_stored_once(monkeypatch, target, epilogue, sizes, config):
    monkeypatch.setattr(matmul, "best_configs", lambda *_: [Candidate(config)])
    (m, n, k), dtype = sizes, "float16" if config.uses_tensor_cores else "float32"
    a, b = integers(m, k, dtype=dtype), integers(n, k, dtype=dtype, seed=1)
    out, columns, rows = (integers(*shape) for shape in ((m, n), (n,), (m,)))
    expected = EPILOGUES[epilogue][1]((a.astype("float32") @ b.T).astype("float16"), out, columns, rows)
    Runner(target)(gemm(m, n, k, epilogue, dtype), a, b, out, columns, rows)
    np.testing.assert_array_equal(out, expected)


def test_a_long_epilogue_runs_within_the_main_loop_of_the_next_tile():
    text = tir.auto_schedule(gemm(8192, 8192, 1024, "in place", "float16"), "cuda -arch=sm_90a").script()
    main_loop = text.partition("T.Pipelined")[2].partition("T.gemm")[2]
    assert main_loop.splitlines()[1].lstrip().startswith("if wave > 0")


@pytest.mark.parametrize("instruction", ["wgmma", "mma", "fma"])
@pytest.mark.parametrize("sizes", [(1, 8, 8), (16, 4096, 4096), (3000, 3000, 64), (64, 64, 10**6)], ids=str)
def test_the_candidates_fit_in_shared_memory(instruction, sizes):
    both, size = (True, True), 4 if instruction == "fma" else 2
    shape = GemmShape(*sizes, 1, instruction, size, (False, False), both, both, EpilogueShape())
    configs = [each.config for each in best_configs(shape, DEFAULT_GPU, may_split=True)]
    assert configs
    for each in configs:
        assert each.stages * (each.block_m + each.block_n) * each.block_k * size <= DEFAULT_GPU.max_shared_bytes
