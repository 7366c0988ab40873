"""How values are held in LLVM, and the state of one function as it is written.

A narrow float is its bits, and a bool is one bit until it is stored.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from tir.arith import Analyzer
from tir.codegen.common import Failures
from tir.errors import Span
from tir.ir import INT64, DType, Var
from tir.runtime.abi import CallWord
from tir.runtime.native import F64, I1, I32, I8, POINTER, VOID, WordBuilder
from tir.runtime.signature import FailureKind


def shaped(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


@functools.cache
def value_type(dtype: DType) -> Any:
    if dtype.is_handle or not dtype.bits:
        return POINTER if dtype.is_handle else VOID
    if dtype.is_float and not dtype.is_narrow_float:
        return shaped({32: ir.FloatType(), 64: F64}[dtype.bits], dtype.lanes)
    return shaped(I1 if dtype.is_bool else ir.IntType(dtype.bits), dtype.lanes)


def storage_type(dtype: DType) -> Any:
    return shaped(I8, dtype.lanes) if dtype.is_bool else value_type(dtype)


def constant(value: float, dtype: DType) -> Any:
    if dtype.is_narrow_float:
        value = DType(f"int{dtype.bits}").wrap(dtype.element.bit_pattern(value))
    scalar = value_type(dtype.element)(float(value) if dtype.is_float and not dtype.is_narrow_float else int(value))
    return scalar if dtype.lanes == 1 else value_type(dtype)([scalar] * dtype.lanes)


def suffix(dtype: DType) -> str:
    """How the name of an overloaded LLVM intrinsic spells a type."""
    element = "i1" if dtype.is_bool else f"{'f' if dtype.is_float else 'i'}{dtype.bits}"
    return element if dtype.lanes == 1 else f"v{dtype.lanes}{element}"


class Emitter:
    def __init__(self, function: Any, failures: Failures, fast_math: bool) -> None:
        self.b = WordBuilder(function)
        self.module, self.call = function.module, function.args[0]
        self.analyzer = Analyzer()
        self.values: dict[Var, Any] = {}
        self.span: Span | None = None  # Of the statement that is being written.
        self.float_flags = ("fast",) if fast_math else ("contract",)
        self.cleanups: list[Callable[[], None]] = []  # Each frees something if it is still held.
        self.stack_used = 0  # The bytes of the buffers on the stack, with those of the deepest call.
        self.in_memory: set[Var] = set()  # The buffers that registers cannot hold, for how they are indexed.
        self._failures = failures
        self._status = self.b.slot(I32, name="status", first=I32(0))
        self._exit = function.append_basic_block("exit")

    def call_external(self, name: str, result: Any, *args: Any, is_pure: bool = False) -> Any:
        """Call a function from outside the module."""
        is_new = name not in self.module.globals
        value = self.b.call_named(name, result, *args)
        if is_new and is_pure:
            self.module.globals[name].attributes.add("nounwind")
            self.module.globals[name].attributes.add("readnone")
        return value

    def constant_bytes(self, data: bytes, name: str = "tir.constant", align: int | None = 64) -> Any:
        kind = ir.ArrayType(I8, len(data))
        variable = ir.GlobalVariable(self.module, kind, self.module.get_unique_name(name))
        variable.initializer, variable.align = kind(bytearray(data)), align
        variable.global_constant, variable.linkage, variable.type = True, "private", POINTER
        return variable

    def outline(self, name: str, *operands: Any) -> "Emitter":
        """The emitter of a function outlined from this one, with the same facts."""
        kind = ir.FunctionType(I32, [POINTER, *operands])
        function = ir.Function(self.module, kind, self.module.get_unique_name(f"{self.b.function.name}.{name}"))
        function.linkage = "internal"
        function.attributes.add("nounwind")
        part = Emitter(function, self._failures, fast_math=False)
        part.analyzer, part.span, part.float_flags = self.analyzer, self.span, self.float_flags
        part.stack_used, part.in_memory = self.stack_used, self.in_memory
        return part

    def leave(self, status: Any = None) -> None:
        """End the function here. What is written next is never reached."""
        if status is not None:
            self.b.store(status, self._status)
        self.b.branch(self._exit)
        self.b.position_at_end(self.b.append_basic_block("after_exit"))

    def leave_unless(self, condition: Any, status: Any, details: Callable[[], Sequence[Any]] = tuple) -> None:
        """`details` writes the words that the failure reports, in the block that only a failure reaches."""
        b = self.b
        fine, failed = b.append_basic_block("ok"), b.append_basic_block("failed")
        b.cbranch(condition, fine, failed).set_weights([1 << 20, 1])
        b.position_at_end(failed)
        for position, detail in enumerate(details()):
            b.write(self.call, CallWord.DETAILS + position, detail)
        b.store(status, self._status)
        b.branch(self._exit)
        b.position_at_end(fine)

    def failure(self, kind: FailureKind, text: str, span: Span | None = None, position: int = 0) -> Any:
        """The status that stands for a new failure."""
        return I32(self._failures.add(kind, text, span or self.span, position))

    def finish(self) -> None:
        self.b.branch(self._exit)
        self.b.position_at_end(self._exit)
        for cleanup in self.cleanups:
            cleanup()
        self.b.ret(self.b.load(self._status, typ=I32))
        self.b.finish()

    def resize(self, value: Any, source: DType, target: DType = INT64) -> Any:
        """An integer or a bool as an integer of another width."""
        if source.bits == target.bits and not source.is_bool:
            return value
        if source.bits > target.bits:
            return self.b.trunc(value, value_type(target))
        extend = self.b.sext if source.is_signed else self.b.zext
        return extend(value, value_type(target))

    def lanewise(self, dtype: DType, scalar: Callable[..., Any], *vectors: Any) -> Any:
        if dtype.lanes == 1:
            return scalar(*vectors)
        lanes = [scalar(*[self.b.extract_element(each, I32(lane)) for each in vectors]) for lane in range(dtype.lanes)]
        return self.pack(dtype, lanes)

    def pack(self, dtype: DType, lanes: Sequence[Any]) -> Any:
        if dtype.lanes == 1:
            return lanes[0]
        vector = value_type(dtype)(ir.Undefined)
        for position, lane in enumerate(lanes):
            vector = self.b.insert_element(vector, lane, I32(position))
        return vector

    def splat(self, dtype: DType, value: Any) -> Any:
        first = self.b.insert_element(value_type(dtype)(ir.Undefined), value, I32(0))
        return self.b.shuffle_vector(first, first.type(ir.Undefined), ir.VectorType(I32, dtype.lanes)(None))
