"""`T.print` on every target, and Python's `print` in script."""

import ctypes

import numpy as np
import pytest

import tir
from tests.support import parse


def test_values_vectors_and_regions_are_printed_at_run_time(anywhere, capfd):
    program = parse(f"""
        @T.prim_func
        def main(A: T.Buffer((2, 3), "float16"), n: T.int64):
            for t in {anywhere.loop(2)}:
                if t == 1:
                    T.print(A[t, 1], n, t > 0, T.int8(-3), (t, None), msg='100% "sure":')
                    T.print(A[0, 0:2] * 2, T.uint32(4000000000), T.float64(0.1), sep="|")
                    T.print("row", t, A[t, 1:3])
    """)
    anywhere(program, np.arange(6, dtype="float16").reshape(2, 3) / 4, 2**40)
    ctypes.CDLL(None).fflush(None)
    lines = ['100% "sure": 1 1099511627776 1 -3 (1, None)', "[0, 0.5]|4000000000|0.1"]
    lines += ["row 1 A[1, 1] = 1", "row 1 A[1, 2] = 1.25"]
    prefix = "block (0, 0, 0) thread (1, 0, 0): " * anywhere.is_gpu
    assert capfd.readouterr().out.splitlines() == [prefix + line for line in lines]


def test_the_dry_run_of_the_simulator_does_not_print_again(capfd):
    program = parse("""
        @T.prim_func
        def main(A: T.Buffer((2, 2), "int32")):
            for t in T.thread_binding(1, thread="blockIdx.x"):
                T.print(A[A[0, 0], 1])
    """)
    tir.build(program, "cuda-sim")(np.array([[1, 2], [3, 4]], "int32"))
    assert capfd.readouterr().out == "block (0, 0, 0) thread (0, 0, 0): 4\n"


SCRIPT = '@T.prim_func\ndef main(A: T.Buffer((4,), "float32")):\n for i in range(4):\n  {}\n  A[i] = 0'


@pytest.mark.parametrize(
    "line",
    ["print(i)", 'print(f"{A[i]:.2f}")', 'print("%s" % (i,))', 'print("{}".format(i + 1))', 'T.print(msg=f"at {i}")'],
)
def test_python_refuses_to_print_a_run_time_value(line):
    with pytest.raises(tir.TirError, match=r"(?s)known only at run time.*print\(.*hint: write T.print"):
        parse(SCRIPT.format(line))


def test_python_still_prints_what_is_known_while_parsing(capsys):
    parse(SCRIPT.format('print(f"{i.dtype} {A.shape[0]}", [f"{k}" for k in (1, 2)])'))
    assert capsys.readouterr().out == "int32 4 ['1', '2']\n"


@pytest.mark.parametrize(("value", "problem"), [("A.data", "is handle"), ("T.Ramp(i, 1, 32)", "at most 26 numbers")])
def test_what_no_line_can_hold_is_refused(value, problem):
    with pytest.raises(tir.TirError, match=problem):
        parse(SCRIPT.format(f"T.print({value})"))
