"""The native loop that runs a launch list. launch_list.py has the format of its program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tir.runtime.abi import (
    LAUNCHER_SYMBOL, NOT_REPLAYED, ArgumentWord, CallWord, DeviceWord, LaunchWord, MoveWord, ReplayWord,
)  # fmt: skip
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
        own_table, replay, launches = b.read(call, CallWord.DEVICE, POINTER), take(POINTER), b.load(cursor, typ=POINTER)
        with b.if_then(b.not_null(replay)):
            run = b.read(replay, ReplayWord.RUN, POINTER)
            status = b.call_pointer(run, I32, replay, call, arguments, values, launches)
            with b.if_then(b.not_(b.equal(status, NOT_REPLAYED))):
                b.ret(status)
        with each_launch(b, launches, arguments, values, lambda last, value: None) as (launch, enter):
            with b.if_then(b.not_null(table := b.read(launch, LaunchWord.TABLE, POINTER))):
                b.write(call, CallWord.DEVICE, table)
                with b.if_then(b.not_(b.equal(b.read(own_table, DeviceWord.WAS_CAPTURED), 0)), likely=False):
                    b.write(table, DeviceWord.WAS_CAPTURED, word(1))
            with b.if_then(b.not_(b.equal(status := enter(call), 0)), likely=False):
                b.ret(status)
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


@contextmanager
def each_launch(
    b: WordBuilder, launches: Any, arguments: Any, values: Any, on_move: Callable[[Any, Any], None]
) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
    """A loop that fills in each function's records. It yields the launch, and what enters it and gives the status.

    `on_move` is given the place of a move's last value, and its new one.
    """
    records, cursor = b.alloca(I64, b.read(launches, 0)), b.variable(b.at(launches, 2))

    def take(size: int) -> Any:
        b.store(b.at(record := b.load(cursor, typ=POINTER), size), cursor)
        return record

    def enter(call: Any) -> Any:
        status = b.call_pointer(b.read(launch, LaunchWord.FUNCTION, POINTER), I32, call, records)
        earlier = b.trunc(b.read(launch, LaunchWord.EARLIER_FAILURES), I32)
        return b.select(b.equal(status, 0), status, b.add(status, earlier))

    with b.for_range(b.read(launches, 1)):
        launch = take(LaunchWord.SIZE)
        with b.for_range(b.read(launch, LaunchWord.MOVE_COUNT)):
            move = take(MoveWord.SIZE)
            is_absolute = b.less(origin := b.read(move, MoveWord.ORIGIN), 0)
            base = b.select(is_absolute, word(0), b.read(arguments, b.select(is_absolute, word(0), origin)))
            value = b.add(base, b.read(values, b.read(move, MoveWord.VALUE)))
            b.write(records, b.read(move, MoveWord.WORD), value)
            on_move(b.at(move, MoveWord.LAST), value)
        yield launch, enter
