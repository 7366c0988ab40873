"""Every intrinsic is in each back end's table, or is refused there by name."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tir
from tests.codegen.deployed import ROOT
from tests.support import parse
from tir.codegen.cuda import intrinsics as cuda
from tir.codegen.llvm import arithmetic as llvm_arithmetic
from tir.codegen.llvm import intrinsics as llvm
from tir.tvm_intrinsics import calls
from tir.extern.functions import c_functions
from tir.interpreter import intrinsics as interpreter
from tir.ir import Evaluate, intrinsics, math_ops, ops, rewrite
from tir.script import T

EXPANSIONS = {name for name, op in intrinsics.INTRINSICS.items() if op.expansion}
# LowerIntrin writes these in terms of others, and the back ends call printf for the last.
WRITTEN_OUT = {*EXPANSIONS, "undef", "type_annotation", "print"}

TABLES = {
    "interpret": {*math_ops.FUNCTIONS, *EXPANSIONS, *interpreter.NAMES},
    "llvm": {*WRITTEN_OUT, *llvm_arithmetic.ELEMENTWISE, *llvm.HANDLERS},
    "cuda-sim": {
        *WRITTEN_OUT,
        *cuda.HANDLERS,
        *cuda.OPERATORS,
        "check_index",
        "check_divisor",
    },  # This target writes the CUDA text too.
}

SAMPLE_OPERANDS = {
    **{op.name: (ops.cast("uint32", 1), 1, 0, 32) for op in intrinsics.WARP_SHUFFLES},
    **{op.name: (op.name != "warp_match" or 1, ops.cast("uint32", 1)) for op in intrinsics.WARP_VOTES},
    "syncthreads_or": (True,),
    "arg_is": ("args", 0, "array"),
    "arg_value": ("args", 0),
    "arg_field": ("args", 0, "rank"),
    "arg_overlap": ("args", 1, "2"),
    "arg_shape": ("args", 0, 0),
    "arg_stride": ("args", 0, 0),
}


@pytest.mark.parametrize("target", TABLES)
def test_every_intrinsic_is_in_the_table_or_refused_by_name(target):
    names = [*intrinsics.INTRINSICS, *intrinsics.FOREIGN_NAMES]
    assert TABLES[target] <= set(names)
    loop = 'T.thread_binding(2, thread="threadIdx.x")' if target == "cuda-sim" else "range(2)"
    template = parse(f"@T.prim_func\ndef main():\n    for i in {loop}:\n        T.evaluate(i)")
    for name in names:
        op = intrinsics.named(name)
        if name in TABLES[target] or op.feature:  # test_ptx.py has those that need certain hardware.
            continue
        if name in calls.NAMES:  # They are replaced before any table is asked.
            continue
        call = ops.call(op, *SAMPLE_OPERANDS.get(name, ()), dtype=tir.ir.INT32)

        program = rewrite(template, {Evaluate: lambda _, call=call: keep(call)})
        with pytest.raises(tir.TirError, match=rf"T\.{name}\b"):
            tir.interpret(program) if target == "interpret" else tir.build(program, target)


@pytest.mark.parametrize("name", math_ops.FUNCTIONS)
def test_the_record_of_a_math_op_is_all_that_script_the_interpreter_and_the_back_ends_need(name):
    op = intrinsics.INTRINSICS[name]
    assert name in T.__all__
    assert getattr(T, name).__doc__
    assert all(name in table for table in TABLES.values())
    if op.libm:
        assert {op.libm, f"{op.libm}f"} <= set(c_functions())

    dtype = tir.ir.FLOAT32 if op.rule([tir.ir.FLOAT32] * op.arity, tir.ir.VOID) else tir.ir.INT32
    operands = np.array([0.75 if dtype.is_float else 3] * op.arity, dtype)
    call = f"T.{name}({', '.join(f'A[{at}]' for at in range(op.arity))})"
    func = parse(f'@T.prim_func\ndef main(A: T.Buffer({op.arity}, "{dtype}")):\n    return {call}')
    assert call in func.script()
    with np.errstate(all="ignore"):
        expected = op.compute(*operands)
    np.testing.assert_equal(tir.interpret(func, operands), expected)
    if op.expansion:
        expanded = rewrite(func, {tir.ir.Call: lambda call: op.expansion(*call.args)})
        np.testing.assert_allclose(tir.interpret(expanded, operands), expected, rtol=1e-6)


def test_a_math_op_takes_its_operands_by_name_and_ignores_a_dtype():
    x, y = T.float32(), T.float32()
    for call in (T.atan2(y=y, x=x), T.atan2(x, y=y, dtype="int8"), T.atan2(x, y, "int8")):
        tir.assert_structural_equal(call, T.atan2(x, y))
    with pytest.raises(TypeError, match="atan2"):
        T.atan2(x)


def test_an_unknown_intrinsic_leaves_nothing_behind_and_travels_to_a_process_that_never_met_it():
    known = dict(intrinsics.INTRINSICS)
    text = '@T.prim_func\ndef main():\n    T.call_packed("f", T.Call("int32", "vendor.count", [1]))'
    func = parse(text)
    assert known == intrinsics.INTRINSICS
    assert tir.structural_equal(func, parse(text))
    assert not tir.structural_equal(func, parse(text.replace("count", "other")))

    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).script(), end='')"
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(func), cwd=ROOT)
    assert printed.decode() == func.script()


def keep(call):
    """A statement that no pass can drop."""
    return Evaluate(ops.call(intrinsics.CALL_EXTERN, "putchar", call, dtype=tir.ir.INT32) if call.is_pure else call)
