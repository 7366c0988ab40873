"""The external functions that the interpreter can call: libm's, and printf for each running thread in turn."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tir.errors import TirError
from tir.extern.calls import extern_as_intrinsic, formula_for
from tir.extern.functions import Library, called_name, find_c_function, printf_operands
from tir.extern.printing import THREAD_POSITION, as_printf
from tir.interpreter import access
from tir.interpreter.expressions import ExpressionCompiler, Thunk
from tir.interpreter.memory import CodeSite, Location
from tir.interpreter.threads import Threads
from tir.ir import Call, StringImm, meaning
from tir.ir.meaning import Value

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|)(.?)", re.DOTALL)
_BITS = {"hh": 8, "h": 16, "": 32, "l": 64, "ll": 64, "z": 64}


def compile_external(compiler: ExpressionCompiler, call: Call) -> Thunk:
    for rewrite in (extern_as_intrinsic, formula_for):
        if (known := rewrite(call)) is not None:
            return compiler.compile(known)
    if called_name(call) == "printf":
        return _compile_printf(compiler, call)
    function = find_c_function(call)
    if function is None or function.library is not Library.LIBM:
        raise TirError(f"only real hardware can call the external function {call.args[0]}", at=call)
    compute = meaning.libm_function(function.name, function.params, function.result, function.outputs)
    operands, count = [compiler.compile(arg) for arg in call.args[1:]], len(function.params)
    site = CodeSite(call.span or compiler.span)

    def run(threads: Threads) -> Value:
        given = [operand(threads) for operand in operands]
        result, *stored = compute(*given[:count])
        for pointer, element, value in zip(given[count:], function.outputs, stored, strict=True):
            access.store(threads, Location(pointer, element, site), value)
        return result

    return run


def compile_print(compiler: ExpressionCompiler, call: Call) -> Thunk:
    on_host, on_device = (compiler.compile(as_printf(call, on_device)) for on_device in (False, True))

    def run(threads: Threads) -> Value:
        threads.values |= {THREAD_POSITION[axis]: index for axis, index in threads.index.items()}
        return (on_host if threads.is_host else on_device)(threads)

    return run


def _compile_printf(compiler: ExpressionCompiler, call: Call) -> Thunk:
    template, given = printf_operands(call)
    if any(each.dtype.is_handle and not isinstance(each, StringImm) for each in given):
        raise TirError("only real hardware can print a pointer", at=call)
    operands = [compiler.compile(each) for each in given]

    def run(threads: Threads) -> Value:
        _printf(threads, template, [operand(threads) for operand in operands])
        return np.int32(len(operands))  # This is CUDA's result.

    return run


def _printf(threads: Threads, template: str, operands: Sequence[Any]) -> None:
    for thread in np.flatnonzero(threads.mask):
        values = iter([each if isinstance(each, str) else threads.each(each)[thread] for each in operands])
        print(_formatted(template, values), end="")


def _formatted(template: str, values: Iterator[Any]) -> str:
    def convert(match: re.Match[str]) -> str:
        options, size, letter = match.groups()
        if letter == "%":
            return letter
        value = next(values, None)
        if letter in tuple("diuoxXc") and isinstance(value, np.integer | np.bool_):
            # As in C, the conversion says how the bits are read.
            modulus = 1 << _BITS["hh" if letter == "c" else size]
            lowest = -modulus // 2 if letter in "di" else 0
            return f"%{options}{letter}" % ((int(value) - lowest) % modulus + lowest)
        if (letter in tuple("eEfFgG") and isinstance(value, np.floating)) or (letter == "s" and isinstance(value, str)):
            return f"%{options}{letter}" % value
        raise TirError(f"printf has no argument that matches {match[0]!r}")

    return _CONVERSION.sub(convert, template)
