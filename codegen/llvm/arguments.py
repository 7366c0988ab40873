"""The intrinsics that read the packed arguments of a call, and test its arrays for overlap."""

from collections.abc import Callable
from typing import Any


from tir.analysis.overlap import Demand
from tir.codegen.common import string_operand
from tir.codegen.llvm.emitter import Emitter, value_type
from tir.ir import Call, ops
from tir.runtime.abi import ArgumentWord, Trait, trait_test
from tir.runtime.native import I64, I8, POINTER, define, word

_FIRST_OVERLAP = "tir_first_overlap"


def _argument_word(e: Emitter, call: Call, args: Any, offset: int, kind: Any = I64) -> Any:
    return e.b.read(args, (ops.constant_value(call.args[1]) or 0) * ArgumentWord.SIZE + offset, kind)


def _arg_is(e: Emitter, call: Call, args: Any, *_: Any) -> Any:
    mask, value = trait_test(string_operand(call, 2))
    return e.b.equal(e.b.and_(_argument_word(e, call, args, ArgumentWord.TRAITS), word(mask)), value)


def _arg_value(e: Emitter, call: Call, args: Any, *_: Any) -> Any:
    offset = ArgumentWord.REAL if call.dtype.is_float else ArgumentWord.VALUE
    return _argument_word(e, call, args, offset, value_type(call.dtype))


def _arg_overlap(e: Emitter, call: Call, args: Any, *_: Any) -> Any:
    return _first_overlap(e, args, ops.constant_value(call.args[1]) or 0, string_operand(call, 2))


def _per_axis(start: int) -> Callable[..., Any]:
    return lambda e, call, args, *_: _argument_word(e, call, args, start + (ops.constant_value(call.args[2]) or 0))


def _first_overlap(e: Emitter, args: Any, position: int, row: str) -> Any:
    if _FIRST_OVERLAP not in e.module.globals:
        _define_first_overlap(e.module)
    table = e.constant_bytes(bytes(map(int, row[:position].ljust(position, "0"))), "tir.overlap", align=None)
    return e.b.call_named(_FIRST_OVERLAP, I64, args, word(position), table)


def _define_first_overlap(module: Any) -> None:
    """It tests one array against all earlier ones, in a loop over a row of the overlap rules."""
    with define(module, _FIRST_OVERLAP, I64, POINTER, I64, POINTER) as (b, args, position, demands):
        b.function.attributes.add("noinline")

        def read(at: Any) -> tuple[Any, Any, Any]:
            record = b.at(args, b.mul(at, word(ArgumentWord.SIZE)))
            begin, end, traits = (b.read(record, ArgumentWord[name]) for name in ("BEGIN", "END", "TRAITS"))
            return begin, end, b.equal(b.and_(traits, word(Trait.COMPACT)), Trait.COMPACT)

        begin, end, is_compact = read(position)
        with b.for_range(position) as other:
            other_begin, other_end, is_other_compact = read(other)
            with b.if_then(b.and_(b.less(begin, other_end), b.less(other_begin, end)), likely=False):
                demand = b.load(b.gep(demands, [other], source_etype=I8), typ=I8)
                is_same = b.and_(b.equal(begin, other_begin), b.equal(end, other_end))
                is_identical = b.and_(is_same, b.and_(is_compact, is_other_compact))
                is_empty = b.or_(b.equal(begin, end), b.equal(other_begin, other_end))
                tolerated = b.select(is_identical, I8(int(Demand.APART_OR_IDENTICAL)), I8(int(Demand.NONE)))
                with b.if_then(b.and_(b.less(tolerated, demand), b.not_(is_empty))):
                    b.ret(other)
        b.ret(word(-1))


HANDLERS: dict[str, Callable[..., Any]] = {
    "arg_is": _arg_is,
    "arg_value": _arg_value,
    "arg_field": lambda e, call, args, *_: _argument_word(e, call, args, ArgumentWord[string_operand(call, 2).upper()]),
    "arg_overlap": _arg_overlap,
    "arg_shape": _per_axis(ArgumentWord.SHAPE),
    "arg_stride": _per_axis(ArgumentWord.STRIDES),
}
