"""Reduce the vectors of device code to what a GPU has: wide, aligned loads, stores and atomics."""

import math
from typing import TypeAlias

from tir.analysis.accesses import is_vector_atomic, pointers_in
from tir.analysis.calls import device_functions
from tir.arith import FactRewriter
from tir.ir import (
    UINT64, AddressOf, Binary, Bind, Broadcast, Buffer, BufferLoad, BufferStore, Call, Cast, Choice, DeviceRegion,
    DType, Evaluate, Expr, FunctionCall, If, IRModule, Let, Not, PrimFunc, Ramp, Select, Seq, Shuffle, Stmt, Storage,
    Var, intrinsics, ops, seq, structural_equal, walk,
)  # fmt: skip
from tir.ir.target import Gpu, gpu_of
from tir.transforms.base import prim_func_pass
from tir.transforms.flatten_buffer import flatten_buffers, is_flat
from tir.transforms.paired_lanes import PairedForm, native_half_operation, paired_form

Lets: TypeAlias = list[tuple[Var, Expr]]

_UINT16 = DType("uint16")


@prim_func_pass
def LowerDeviceVectors(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """
    B[r] = A[r] + T.Broadcast(x, 4)    ->    a: T.float32x4 = A[r]
                                             B[r] = T.Shuffle([a[0] + x, a[1] + x, a[2] + x, a[3] + x], ...)

    Arithmetic is done lane by lane, or two lanes at a time where the GPU has such an instruction. An access is split
    into the widest parts, up to the GPU's vector width, that are proved to be aligned.
    """
    on_device = func.name in device_functions(mod)
    if not (on_device or func.contains(DeviceRegion)) or all(expr.dtype.lanes == 1 for expr in walk(func.body, Expr)):
        return func
    # Alignment is a matter of flat offsets.
    if not all(is_flat(buffer) for buffer in walk(func.body, Buffer)):
        func = flatten_buffers(func)
    return _Splitter(on_device, gpu_of(func.target)).visit(func)


def address_of(pointer: Expr) -> Expr:
    return ops.reinterpret(UINT64, pointer)


def widest_access(buffer: Buffer, index: Ramp, gpu: Gpu, is_atomic: bool) -> int:
    """How many lanes one instruction could move, if they were aligned."""
    size = gpu.atomic_add_bytes(buffer.dtype) * (buffer.scope() == "global") if is_atomic else gpu.vector_bytes
    return math.gcd(index.lanes, size // buffer.dtype.bytes) if size and ops.constant_value(index.stride) == 1 else 1


def _named(value: Expr, name: str, lets: Lets) -> Expr:
    if not value.child_fields:
        return value
    var = Var(name, value.dtype)
    lets.append((var, value))
    return var


class _Splitter(FactRewriter):
    def __init__(self, on_device: bool, gpu: Gpu) -> None:
        super().__init__()
        self._on_device, self._gpu = on_device, gpu
        self._alignments: dict[Var, int] = {}
        self._on_chip: set[Var] = set()  # Pointers into what a kernel allocates, whatever scope they state.

    def visit_device_region(self, region: DeviceRegion) -> Stmt:
        outer = self._on_device
        self._on_device = True
        region = self.visit_children(region)
        self._on_device = outer
        return region

    def visit_if(self, branch: If) -> Stmt:
        result = super().visit_if(branch)
        # The second version of a kernel is not worth having if no access of the first came out wider.
        match result:
            case If(condition, Seq((DeviceRegion() as fast,)), Seq((general,))) if condition.is_movable:
                return fast if structural_equal(fast, general) else result
        return result

    def visit_storage(self, stmt: Storage) -> Stmt:
        self._alignments[stmt.data] = self._gpu.vector_bytes
        if self._on_device:
            self._on_chip.add(stmt.data)
        return self.visit_children(stmt)

    def _alignment(self, pointer: Expr) -> int:
        match pointer:
            case AddressOf(buffer, (index,)):
                return math.gcd(self._alignment(buffer.data), self.analyzer.factor(index) * buffer.dtype.bytes)
            case Call(_, intrinsics.POINTER_ADD, (base, offset)):
                return math.gcd(self._alignment(base), self.analyzer.factor(offset))
            case Var() if pointer in self._alignments:
                return self._alignments[pointer]
        return self.analyzer.factor(address_of(pointer))

    def visit_bind(self, bind: Bind) -> Stmt:
        if bind.var.dtype.is_handle and not isinstance(bind.value, Var):
            self._alignments[bind.var] = self._alignment(bind.value)
        if bind.var.dtype.is_handle and not self._on_chip.isdisjoint(pointers_in(bind.value)):
            self._on_chip.add(bind.var)
        if not self._on_device or bind.var.dtype.lanes == 1:
            return self.visit_children(bind)
        lets: Lets = []
        value = self._whole(bind.value, lets)
        return seq([Bind(*let) for let in lets], bind.replace(value=value))

    def visit_buffer_store(self, store: BufferStore) -> Stmt:
        if not self._on_device or store.value.dtype.lanes == 1:
            return self.visit_children(store)
        lets: Lets = []
        stores = [store.copy(value=value, indices=(index,)) for index, value in self._writes(store, store.value, lets)]
        return seq([Bind(*let) for let in lets], stores)

    def visit_evaluate(self, stmt: Evaluate) -> Stmt:
        if not (self._on_device and is_vector_atomic(stmt.value)):
            return self.visit_children(stmt)
        lets: Lets = []
        atomics = self._atomics(stmt.value, lets)
        return seq([Bind(*let) for let in lets], [stmt.copy(value=each) for each in atomics])

    def _atomics(self, call: Call, lets: Lets) -> list[Call]:
        place, vector = call.args
        assert isinstance(place, AddressOf)
        return [
            ops.call(call.op, place.copy(indices=(index,)), _named(value, "value", lets)).at(call)
            for index, value in self._writes(place, vector, lets)
        ]

    def _writes(self, place: BufferStore | AddressOf, vector: Expr, lets: Lets) -> list[tuple[Expr, Expr]]:
        """The index and the value of each instruction of a store or an atomic."""
        value = self._whole(vector, lets)
        parts = self._parts(place, lets)
        if len(parts) == 1:
            return [(parts[0], value)]
        # All of the value and all of the index are read before any of it is written.
        if isinstance(value, Shuffle) and len(value.vectors) == value.dtype.lanes:
            lanes = list(value.vectors)
        else:
            lanes = _extracted(_named(value, "value", lets))
        lanes = [lane if lane.is_pure else _named(lane, "lane", lets) for lane in lanes]
        parts = [part if part.is_pure else _named(part, "index", lets) for part in parts]
        width = parts[0].dtype.lanes
        return [(part, ops.pack(lanes[at * width : (at + 1) * width])) for at, part in enumerate(parts)]

    def visit_expr(self, expr: Expr) -> Expr:
        if not self._on_device or (expr.dtype.lanes == 1 and not isinstance(expr, Shuffle)):
            native = native_half_operation(expr, self._gpu) if self._on_device and isinstance(expr, Cast) else None
            return self.visit_children(expr if native is None else native)
        lets: Lets = []
        result = self._whole(expr, lets)
        for var, value in reversed(lets):
            result = Let(var, value, result)
        return result

    def _parts(self, access: BufferLoad | BufferStore | AddressOf, lets: Lets) -> list[Expr]:
        """The indices of the instructions that make up an access."""
        (index,), buffer, is_atomic = access.indices, access.buffer, isinstance(access, AddressOf)
        if not isinstance(index, Ramp) or buffer.scope() == "local" or (is_atomic and buffer.data in self._on_chip):
            return self._lanes(index, lets)
        aligned = math.gcd(self.analyzer.factor(index.base), max(self._alignment(buffer.data) // buffer.dtype.bytes, 1))
        width = math.gcd(widest_access(buffer, index, self._gpu, is_atomic), aligned)
        if width == 1:
            return self._lanes(index, lets)
        base = self.visit(index.base)
        base = base if width == index.lanes else _named(base, "base", lets)
        return [Ramp(base + ops.cast(base.dtype, first), index.stride, width) for first in range(0, index.lanes, width)]

    def _whole(self, expr: Expr, lets: Lets) -> Expr:
        """A vector as one value: a variable, a wide load, a choice or a call, or else its lanes packed."""
        match expr:
            case Var():
                return expr
            case BufferLoad():
                parts = self._parts(expr, lets)
                if len(parts) == 1:
                    return expr.replace(indices=tuple(parts))
                return ops.pack(self._load(expr, parts, lets))
            case Cast(dtype) if dtype.is_float8 and (form := paired_form(expr, self._gpu)):
                words = [ops.reinterpret(_UINT16, pair) for pair in self._paired(form, lets)]
                return ops.reinterpret(dtype, ops.pack(words))
            case Choice() if expr.condition.dtype.lanes == 1:
                return self.visit_children(expr)
            case Call() if is_vector_atomic(expr):
                olds = [_named(each, "old", lets) for each in self._atomics(expr, lets)]
                return olds[0] if len(olds) == 1 else ops.pack([lane for each in olds for lane in _extracted(each)])
        return self.visit_children(expr) if _is_opaque(expr) else ops.pack(self._lanes(expr, lets))

    def _load(self, load: BufferLoad, parts: list[Expr], lets: Lets) -> list[Expr]:
        loads = [_named(load.copy(indices=(part,)), f"{load.buffer.name}_value", lets) for part in parts]
        return [lane for each in loads for lane in _extracted(each)]

    def _lanes(self, expr: Expr, lets: Lets) -> list[Expr]:
        if expr.dtype.lanes == 1 and not isinstance(expr, Shuffle):
            return [self.visit(expr)]
        lanes = expr.dtype.lanes
        match expr:
            case Broadcast(value):
                return [_named(self.visit(value), "value", lets)] * lanes
            case Ramp(base, stride):
                ramp = Ramp(_named(self.visit(base), "base", lets), _named(self.visit(stride), "stride", lets), lanes)
                return _extracted(ramp)
            case BufferLoad():
                return self._load(expr, self._parts(expr, lets), lets)
            case Shuffle(vectors, picked):
                given = [lane for vector in vectors for lane in self._lanes(vector, lets)]
                given = [_named(lane, "lane", lets) if lane.has_effect else lane for lane in given]
                return [given[index] for index in picked]
            case Binary(a, b):
                return [
                    type(expr)(x, y).at(expr) for x, y in zip(self._lanes(a, lets), self._lanes(b, lets), strict=True)
                ]
            case Not(a):
                return [Not(lane) for lane in self._lanes(a, lets)]
            case Cast(dtype) if form := paired_form(expr, self._gpu):
                pairs = [_named(pair, "pair", lets) for pair in self._paired(form, lets)]
                return [ops.cast(dtype.element, lane) for pair in pairs for lane in _extracted(pair)]
            case Cast(dtype, value):
                return [ops.cast(dtype.element, lane) for lane in self._lanes(value, lets)]
            case Select(condition, a, b) if condition.dtype.lanes > 1:
                return [
                    Select(*each) for each in zip(*[self._lanes(part, lets) for part in (condition, a, b)], strict=True)
                ]
            case Call(_, op, args) if op.is_elementwise:
                return [ops.call(op, *each) for each in zip(*[self._lanes(arg, lets) for arg in args], strict=True)]
            case Let(var, value, body):
                lets.append((var, self._whole(value, lets) if value.dtype.lanes > 1 else self.visit(value)))
                return self._lanes(body, lets)
        return _extracted(_named(self._whole(expr, lets), "value", lets))

    def _paired(self, form: PairedForm, lets: Lets) -> list[Expr]:
        return [form.make(*pairs) for pairs in zip(*[self._pairs(each, lets) for each in form.operands], strict=True)]

    def _pairs(self, vector: Expr, lets: Lets) -> list[Expr]:
        """Two bytes are taken, and joined, as a uint16. Otherwise NVRTC splits each register into its bytes."""
        if vector.dtype.is_float8:
            words = ops.reinterpret(_UINT16.with_lanes(vector.dtype.lanes // 2), self._whole(vector, lets))
            return [
                ops.reinterpret(vector.dtype.with_lanes(2), each) for each in _extracted(_named(words, "words", lets))
            ]
        lanes = self._lanes(vector, lets)
        return [ops.pack(lanes[at : at + 2]) for at in range(0, len(lanes), 2)]


def _is_opaque(expr: Expr) -> bool:
    return isinstance(expr, FunctionCall) or (isinstance(expr, Call) and not expr.op.is_elementwise)


def _extracted(vector: Expr) -> list[Expr]:
    return [ops.extract(vector, lane) for lane in range(vector.dtype.lanes)]
