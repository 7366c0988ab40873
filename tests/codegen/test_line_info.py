"""The program's own lines in the cubin, for profilers."""

import re
import runpy
from unittest import mock

import pytest

import tir
from tir.runtime import nvrtc

pytest.importorskip("cupy")

PROGRAM = """from tir.script import T
@T.prim_func
def scale(A: T.Buffer((32, 8), "float32"), n: T.int32):
    for t in T.thread_binding(32, thread="threadIdx.x"):
        for i in T.unroll(n):
            A[t, 0] = A[t, 0] * 3
        A[t, 1] = T.sqrt(A[t, 2])
"""


def lines_in_ptx(path, text, **options):
    """None if nothing had to be compiled."""
    path.write_text(text)
    with mock.patch.object(nvrtc, "compile_cubin", wraps=nvrtc.compile_cubin) as spy:
        assert "#line" not in tir.build(runpy.run_path(str(path))["scale"], "cuda", **options).device_source
    if not spy.called:
        return None
    ptx, _ = nvrtc.compile_listing(*spy.call_args.args)
    file = re.search(rf'\.file\s+(\d+) "{re.escape(str(path))}"', ptx)
    return {int(line) for line in re.findall(rf"\.loc\s+{file[1]} (\d+)", ptx)} if file else set()


def test_the_lines_are_the_programs_own_and_never_stale(tmp_path, cache, monkeypatch):
    path = tmp_path / "my kernels.py"
    assert lines_in_ptx(path, PROGRAM) == set()
    assert lines_in_ptx(path, PROGRAM, line_info=True) >= {5, 6, 7}
    monkeypatch.setenv("TIR_LINE_INFO", "1")
    assert lines_in_ptx(path, PROGRAM) is None
    assert {15, 16, 17} <= lines_in_ptx(path, "\n" * 10 + PROGRAM) <= set(range(12, 18))
    assert lines_in_ptx(path, "\n" * 20 + PROGRAM, line_info=False) is None
