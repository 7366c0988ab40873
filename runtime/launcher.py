"""The native loop that runs a launch list. launch_list.py has the format of its program."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from tir.runtime.abi import LAUNCHER_SYMBOL, ArgumentWord, CallWord, DeviceWord
from tir.runtime.native import I32, I64, POINTER, VOID, WordBuilder, define, word

_MISFIT = 1
_BEGIN, _END, _IS_WRITTEN, _RANGE_WORDS = range(4)


def source() -> str:
    module = ir.Module("tir_launcher")
    with define(module, "compare_ranges", I32, POINTER, POINTER) as (b, first, second):
        begins = b.read(first, _BEGIN), b.read(second, _BEGIN)
        b.ret(b.sub(b.zext(b.less(*reversed(begins)), I32), b.zext(b.less(*begins), I32)))
    with define(module, LAUNCHER_SYMBOL, I32, POINTER, POINTER) as (b, call, arguments):
        program, values = (b.read(arguments, at * ArgumentWord.SIZE + ArgumentWord.VALUE, POINTER) for at in (0, 1))
        cursor = b.variable(program)

        def take(kind: Any = I64) -> Any:
            place = b.load(cursor, typ=POINTER)
            b.store(b.at(place, 1), cursor)
            return b.load(place, typ=kind)

        with b.for_range(take()):
            given = b.and_(b.read(arguments, take()), take())
            _refuse_if(b, b.not_(b.equal(given, b.read(values, take()))))
        _check_overlaps(b, take, arguments)
        _launch_all(b, take, call, arguments, values)
        b.ret(I32(0))
    return str(module)


def _refuse_if(b: WordBuilder, condition: Any) -> None:
    with b.if_then(condition, likely=False):
        b.ret(I32(_MISFIT))


def _check_overlaps(b: WordBuilder, take: Callable[..., Any], arguments: Any) -> None:
    """By a sweep over the sorted byte ranges, since an optimizer's step writes hundreds of arrays."""
    count = take()
    ranges = b.alloca(I64, b.mul(count, word(_RANGE_WORDS)))
    with b.for_range(count) as number:
        record, own = b.at(arguments, take()), b.at(ranges, b.mul(number, word(_RANGE_WORDS)))
        b.write(own, _BEGIN, b.read(record, ArgumentWord.BEGIN))
        b.write(own, _END, b.read(record, ArgumentWord.END))
        b.write(own, _IS_WRITTEN, take())
    b.call_named("qsort", VOID, ranges, count, word(8 * _RANGE_WORDS), b.module.globals["compare_ranges"])
    end_of_all, end_of_written = b.variable(word(0)), b.variable(word(0))
    with b.for_range(count) as number:
        own = b.at(ranges, b.mul(number, word(_RANGE_WORDS)))
        end, is_read_only = b.read(own, _END), b.equal(b.read(own, _IS_WRITTEN), 0)
        furthest, written = b.load(end_of_all, typ=I64), b.load(end_of_written, typ=I64)
        _refuse_if(b, b.less(b.read(own, _BEGIN), b.select(is_read_only, written, furthest)))
        b.store(b.select(b.less(furthest, end), end, furthest), end_of_all)
        b.store(b.select(is_read_only, written, end), end_of_written)


def _launch_all(b: WordBuilder, take: Callable[..., Any], call: Any, arguments: Any, values: Any) -> None:
    own_table, records = b.read(call, CallWord.DEVICE, POINTER), b.alloca(I64, take())
    with b.for_range(take()):
        function, table, earlier_failures = take(POINTER), take(POINTER), take()
        with b.for_range(take()):
            place, origin, value = take(), take(), b.read(values, take())
            b.write(records, place, b.add(value, b.select(b.less(origin, 0), word(0), _word_at(b, arguments, origin))))
        with b.if_then(b.not_null(table)):
            b.write(call, CallWord.DEVICE, table)
            with b.if_then(b.not_(b.equal(b.read(own_table, DeviceWord.WAS_CAPTURED), 0)), likely=False):
                b.write(table, DeviceWord.WAS_CAPTURED, word(1))
        status = b.call_pointer(function, I32, call, records)
        with b.if_then(b.not_(b.equal(status, 0)), likely=False):
            b.ret(b.add(status, b.trunc(earlier_failures, I32)))


def _word_at(b: WordBuilder, record: Any, position: Any) -> Any:
    """Any word if the position is negative."""
    return b.read(record, b.select(b.less(position, 0), word(0), position))
