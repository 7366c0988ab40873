"""The one piece of native code that knows CPython's ABI.

It is a `METH_FASTCALL` function that fills the argument records from the commonest kinds of object, finds the
stream and the device table, and calls a compiled entry without the GIL. For anything else it calls the entry's
Python path, which also registers new types with it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tir.ir.dtype import DLPACK_FORMATS
from tir.runtime import dlpack
from tir.runtime.abi import (
    MAX_DEVICES, MAX_RANK, STUB_ATTRIBUTES, STUB_SYMBOL, TYPE_SHIFT, ArgumentWord, CallWord, DeviceWord, EntryWord,
    Reader, ResultKind, RouteWord, StateWord, TorchWord, Trait,
)  # fmt: skip
from tir.runtime.native import F64, I16, I32, I64, I8, POINTER, VOID, WordBuilder, word

# From the end of the object header in NumPy's PyArrayObject_fields, which has been the same since NumPy 1.7.
_NUMPY_DATA, _NUMPY_NDIM, _NUMPY_SHAPE, _NUMPY_STRIDES, _NUMPY_DTYPE, _NUMPY_FLAGS = 0, 8, 16, 24, 40, 48
_NUMPY_WRITEABLE = 0x400
_HEADER = object.__basicsize__

_PYTHON_FUNCTIONS = {
    "PyBool_FromLong": (POINTER, I64),
    "PyDict_GetItem": (POINTER, POINTER, POINTER),
    "PyErr_Clear": (VOID,),
    "PyEval_RestoreThread": (VOID, POINTER),
    "PyEval_SaveThread": (POINTER,),
    "PyFloat_AsDouble": (F64, POINTER),
    "PyFloat_FromDouble": (POINTER, F64),
    "PyLong_AsLongLong": (I64, POINTER),
    "PyLong_AsLongLongAndOverflow": (I64, POINTER, POINTER),
    "PyLong_FromLongLong": (POINTER, I64),
    "PyLong_FromUnsignedLongLong": (POINTER, I64),
    "PyObject_GetAttr": (POINTER, POINTER, POINTER),
    "PyObject_Vectorcall": (POINTER, POINTER, POINTER, I64, POINTER),
    "PyTuple_GetItem": (POINTER, POINTER, I64),
    "PyTuple_Size": (I64, POINTER),
    "Py_DecRef": (VOID, POINTER),
    "Py_IncRef": (VOID, POINTER),
}


def source() -> str:
    module = ir.Module("tir_stub")
    _Stub(module).write()
    return str(module)


class _Stub:
    def __init__(self, module: Any) -> None:
        self._functions = {
            name: ir.Function(module, ir.FunctionType(result, operands), name)
            for name, (result, *operands) in _PYTHON_FUNCTIONS.items()
        }
        function = ir.Function(module, ir.FunctionType(POINTER, [POINTER, POINTER, I64, POINTER]), STUB_SYMBOL)
        self._self, self._args, self._count, self._keywords = function.args
        self.b = WordBuilder(function)
        self._slow = function.append_basic_block("python_path")

    def _py(self, name: str, *args: Any) -> Any:
        return self.b.call(self._functions[name], args)

    def _guard(self, condition: Any) -> None:
        """Go on only if `condition` holds. Otherwise, leave the call to Python."""
        proceed = self.b.append_basic_block()
        self.b.cbranch(condition, proceed, self._slow).set_weights([1000, 1])
        self.b.position_at_end(proceed)

    def _object(self, value: Any) -> Any:
        self._guard(self.b.not_null(value))
        return value

    def write(self) -> None:
        b = self.b
        entry = b.inttoptr(self._py("PyLong_AsLongLong", self._py("PyTuple_GetItem", self._self, word(0))), POINTER)
        self._state = b.read(entry, EntryWord.STATE, POINTER)
        self._guard(b.and_(b.equal(self._count, b.read(entry, EntryWord.COUNT)), b.not_(b.not_null(self._keywords))))
        self._is_on_gpu = b.not_(b.equal(b.read(entry, EntryWord.IS_ON_GPU), 0))
        self._device, self._library = b.variable(word(-1)), b.variable(word(0))
        records = b.alloca(I64, b.mul(self._count, word(ArgumentWord.SIZE)))
        with b.for_range(self._count) as position:
            self._read_argument(
                b.read(self._args, position, POINTER), b.at(records, b.mul(position, word(ArgumentWord.SIZE)))
            )
        call = b.slot(I64, CallWord.SIZE)
        with self._on_device(entry, call) as function:
            thread = self._py("PyEval_SaveThread")
            status = b.call_pointer(function, I32, call, records)
            self._py("PyEval_RestoreThread", thread)
        with b.if_then(b.not_(b.equal(status, 0)), likely=False):
            self._fail(status, call)
        self._mark_written(entry, records)
        self._return(b.read(entry, EntryWord.RESULT), call)
        b.position_at_end(self._slow)
        self._py("PyErr_Clear")
        python_path = self._py("PyTuple_GetItem", self._self, word(1))
        b.ret(self._py("PyObject_Vectorcall", python_path, self._args, self._count, self._keywords))
        b.finish()

    def _read_argument(self, value: Any, record: Any) -> None:
        b = self.b
        kind = b.field(value, _HEADER - 8, POINTER)
        found = self._object(self._py("PyDict_GetItem", b.read(self._state, StateWord.READERS, POINTER), kind))
        reader = self._py("PyLong_AsLongLong", found)
        array, done = (b.append_basic_block(name) for name in ("array", "next"))
        self._storage_end = b.variable(word(-1))
        switch = b.switch(reader, self._slow)
        for case, read in (
            (Reader.INT, self._read_int),
            (Reader.FLOAT, self._read_float),
            (Reader.NUMPY, self._read_numpy),
            (Reader.CUPY, self._read_cupy),
            (Reader.TORCH, self._read_torch),
        ):
            switch.add_case(word(case), block := b.append_basic_block(case.name.lower()))
            b.position_at_end(block)
            read(value, record)
            b.branch(done if case in (Reader.INT, Reader.FLOAT) else array)
        b.position_at_end(array)
        self._compute_byte_range(record)
        self._guard(b.icmp_unsigned("<=", b.read(record, ArgumentWord.END), b.load(self._storage_end, typ=I64)))
        b.branch(done)
        b.position_at_end(done)

    def _read_int(self, value: Any, record: Any) -> None:
        b = self.b
        number = self._py("PyLong_AsLongLongAndOverflow", value, overflow := b.slot(I32))
        self._guard(b.equal(b.load(overflow, typ=I32), 0))
        traits = Trait.NUMBER | Trait.SIGNED
        b.write(record, ArgumentWord.TRAITS, b.select(b.less(number, 0), word(traits), word(traits | Trait.UNSIGNED)))
        b.write(record, ArgumentWord.VALUE, number)
        b.write(record, ArgumentWord.REAL, b.sitofp(number, F64))

    def _read_float(self, value: Any, record: Any) -> None:
        self.b.write(record, ArgumentWord.TRAITS, word(Trait.NUMBER))
        self.b.write(record, ArgumentWord.REAL, self._py("PyFloat_AsDouble", value))

    def _type_code(self, dtype: Any) -> Any:
        codes = self.b.read(self._state, StateWord.TYPE_CODES, POINTER)
        return self._py("PyLong_AsLongLong", self._object(self._py("PyDict_GetItem", codes, dtype)))

    @contextmanager
    def _axes(self, record: Any, address: Any, code: Any, traits: Any, ndim: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Fill in an array's first words, and then give each axis with the places for its size and stride."""
        b = self.b
        self._guard(b.less(ndim, MAX_RANK + 1))
        b.write(record, ArgumentWord.TRAITS, b.or_(b.shl(code, word(TYPE_SHIFT)), traits))
        b.write(record, ArgumentWord.VALUE, address)
        b.write(record, ArgumentWord.NDIM, ndim)
        with b.for_range(ndim) as axis:
            yield axis, b.at(b.at(record, ArgumentWord.SHAPE), axis), b.at(b.at(record, ArgumentWord.STRIDES), axis)

    def _read_numpy(self, value: Any, record: Any) -> None:
        b = self.b
        self._guard(b.not_(self._is_on_gpu))
        fields = b.gep(value, [word(_HEADER)], source_etype=I8)
        is_read_only = b.equal(b.and_(b.field(fields, _NUMPY_FLAGS, I32), I32(_NUMPY_WRITEABLE)), 0)
        traits = b.select(is_read_only, word(0), word(Trait.WRITABLE))
        code, ndim = (
            self._type_code(b.field(fields, _NUMPY_DTYPE, POINTER)),
            b.sext(b.field(fields, _NUMPY_NDIM, I32), I64),
        )
        with self._axes(record, b.field(fields, _NUMPY_DATA, I64), code, traits, ndim) as (axis, size, stride):
            b.store(b.read(b.field(fields, _NUMPY_SHAPE, POINTER), axis), size)
            b.store(b.read(b.field(fields, _NUMPY_STRIDES, POINTER), axis), stride)

    @contextmanager
    def _attribute(self, owner: Any, name: str) -> Iterator[Any]:
        text = self.b.read(self._state, StateWord.NAMES + STUB_ATTRIBUTES.index(name), POINTER)
        yield (value := self._object(self._py("PyObject_GetAttr", owner, text)))
        self._py("Py_DecRef", value)

    def _integer_attribute(self, owner: Any, name: str) -> Any:
        with self._attribute(owner, name) as value:
            return self._py("PyLong_AsLongLong", value)

    def _read_cupy(self, value: Any, record: Any) -> None:
        b = self.b
        with self._attribute(value, "data") as memory:
            address, device = self._integer_attribute(memory, "ptr"), self._integer_attribute(memory, "device_id")
        self._join_device(device, word(Reader.CUPY))
        with self._attribute(value, "dtype") as dtype:
            pass  # The array keeps its dtype alive.
        code = self._type_code(dtype)
        with self._attribute(value, "shape") as shape, self._attribute(value, "strides") as strides:
            ndim = self._py("PyTuple_Size", shape)
            kept = b.select(b.less(ndim, MAX_RANK), ndim, word(MAX_RANK))
            with self._axes(record, address, code, word(Trait.WRITABLE), kept) as (axis, *places):
                for sizes, place in zip((shape, strides), places, strict=True):
                    b.store(self._py("PyLong_AsLongLong", self._py("PyTuple_GetItem", sizes, axis)), place)
        self._guard(b.equal(ndim, kept))

    def _torch(self, position: TorchWord, kind: Any = POINTER) -> Any:
        return self.b.read(self.b.read(self._state, StateWord.TORCH, POINTER), position, kind)

    def _read_torch(self, value: Any, record: Any) -> None:
        b, layout = self.b, dlpack.DLTensor
        tensor = b.slot(I64, ctypes.sizeof(layout) // 8)
        view = b.field(self._torch(TorchWord.EXCHANGE_API), dlpack.ExchangeApi.view.offset, POINTER)
        self._guard(b.equal(b.call_pointer(view, I32, value, tensor), 0))
        device_type = b.field(tensor, layout.device_type.offset, I32)
        with b.if_else(b.equal(device_type, dlpack.CUDA_DEVICE)) as (on_gpu, otherwise):
            with on_gpu:
                self._join_device(b.sext(b.field(tensor, layout.device_id.offset, I32), I64), word(Reader.TORCH))
            with otherwise:
                self._guard(b.and_(b.equal(device_type, dlpack.CPU_DEVICES[0]), b.not_(self._is_on_gpu)))
        data, strides = b.field(tensor, layout.data.offset, I64), b.field(tensor, layout.strides.offset, POINTER)
        kind, bits = (b.zext(b.field(tensor, part.offset, I8), I64) for part in (layout.code, layout.bits))
        lanes = b.zext(b.field(tensor, layout.lanes.offset, I16), I64)
        is_known = b.or_(b.equal(lanes, 1), b.equal(kind, DLPACK_FORMATS["float4_e2m1fnx2"]))
        self._guard(b.and_(is_known, b.not_(b.equal(data, 0))))
        bits = b.mul(bits, lanes)
        address, code = b.add(data, b.field(tensor, layout.byte_offset.offset, I64)), b.or_(b.shl(kind, word(8)), bits)
        ndim = b.sext(b.field(tensor, layout.ndim.offset, I32), I64)
        self._check_storage(value, address, itemsize := b.lshr(bits, word(3)))
        with self._axes(record, address, code, word(Trait.WRITABLE | Trait.VERSIONED), ndim) as (axis, size, stride):
            b.store(b.read(b.field(tensor, layout.shape.offset, POINTER), axis), size)
            b.store(b.mul(b.read(self._object(strides), axis), itemsize), stride)

    def _check_storage(self, value: Any, address: Any, itemsize: Any) -> None:
        """Leave to Python the tensors that `torch_tensors.why_unreadable` may reject. No program takes complex ones."""
        b = self.b
        tensor = b.at(value, self._torch(TorchWord.PAYLOAD, I64))
        self._guard(b.equal(b.call_pointer(self._torch(TorchWord.IS_NEGATED), I8, tensor), 0))
        offset, size = b.slot(I64), b.slot(I64)
        for function, place in ((TorchWord.STORAGE_OFFSET, offset), (TorchWord.STORAGE_BYTES, size)):
            self._guard(b.equal(b.call_pointer(self._torch(function), I32, tensor, place), 0))
        start = b.sub(address, b.mul(b.load(offset, typ=I64), itemsize))
        self._guard(b.not_(b.equal(start, 0)))
        b.store(b.add(start, b.load(size, typ=I64)), self._storage_end)

    def _mark_written(self, entry: Any, records: Any) -> None:
        """As `torch_tensors.mark_written` does."""
        b = self.b
        with b.for_range(b.read(entry, EntryWord.WRITTEN_COUNT)) as number:
            position = b.read(b.read(entry, EntryWord.WRITTEN, POINTER), number)
            traits = b.read(b.at(records, b.mul(position, word(ArgumentWord.SIZE))), ArgumentWord.TRAITS)
            with b.if_then(b.not_(b.equal(b.and_(traits, word(Trait.VERSIONED)), 0))):
                tensor = b.at(b.read(self._args, position, POINTER), self._torch(TorchWord.PAYLOAD, I64))
                counter = b.call_pointer(self._torch(TorchWord.VERSION_COUNTER), POINTER, tensor)
                with b.if_then(b.not_null(b.load(counter, typ=POINTER))):
                    b.call_pointer(self._torch(TorchWord.BUMP_VERSION), VOID, tensor)

    def _join_device(self, device: Any, library: Any) -> None:
        """All the arrays of a native call are on one GPU and of one library, whose stream the call uses."""
        b = self.b
        known_device, known_library = b.load(self._device, typ=I64), b.load(self._library, typ=I64)
        agrees = b.or_(
            b.equal(known_library, 0), b.and_(b.equal(known_library, library), b.equal(known_device, device))
        )
        self._guard(b.and_(self._is_on_gpu, agrees))
        b.store(device, self._device)
        b.store(library, self._library)

    def _compute_byte_range(self, record: Any) -> None:
        """Work out which bytes an array spans, and whether it is compact."""
        b = self.b
        traits, address, ndim = (
            b.read(record, at) for at in (ArgumentWord.TRAITS, ArgumentWord.VALUE, ArgumentWord.NDIM)
        )
        itemsize = b.and_(b.lshr(traits, word(TYPE_SHIFT + 3)), word(0x1F))
        dense, begin, end = b.variable(itemsize), b.variable(address), b.variable(b.add(address, itemsize))
        compact = b.variable(word(Trait.COMPACT))
        with b.for_range(ndim) as iteration:
            axis = b.sub(b.sub(ndim, word(1)), iteration)
            size, stride = (b.read(b.at(record, start), axis) for start in (ArgumentWord.SHAPE, ArgumentWord.STRIDES))
            is_dense = b.or_(b.equal(size, 1), b.equal(stride, b.load(dense, typ=I64)))
            b.store(b.select(is_dense, b.load(compact, typ=I64), word(0)), compact)
            b.store(b.mul(b.load(dense, typ=I64), size), dense)
            span = b.mul(b.sub(size, word(1)), stride)
            b.store(b.add(b.load(begin, typ=I64), b.select(b.less(span, 0), span, word(0))), begin)
            b.store(b.add(b.load(end, typ=I64), b.select(b.less(span, 0), word(0), span)), end)
        is_empty = b.equal(b.load(dense, typ=I64), 0)
        found = b.select(is_empty, word(Trait.COMPACT), b.load(compact, typ=I64))
        b.write(record, ArgumentWord.TRAITS, b.or_(b.or_(traits, found), word(Trait.HERE)))
        b.write(record, ArgumentWord.BEGIN, b.select(is_empty, address, b.load(begin, typ=I64)))
        b.write(record, ArgumentWord.END, b.select(is_empty, address, b.load(end, typ=I64)))

    @contextmanager
    def _on_device(self, entry: Any, call: Any) -> Iterator[Any]:
        """Give the call its table and stream, and make the arrays' device the current one. Yields the code to run."""
        b = self.b
        pushed, context = b.variable(POINTER(None)), b.slot(POINTER)
        function = b.variable(b.read(entry, EntryWord.FUNCTION, POINTER))
        with b.if_then(self._is_on_gpu):
            device = b.load(self._device, typ=I64)
            self._guard(b.icmp_unsigned("<", device, word(MAX_DEVICES)))
            route = b.at(b.read(entry, EntryWord.ROUTES, POINTER), b.mul(device, word(RouteWord.SIZE)))
            table = self._object(b.read(route, RouteWord.TABLE, POINTER))
            b.store(b.read(route, RouteWord.FUNCTION, POINTER), function)
            b.write(call, CallWord.DEVICE, table)
            self._find_stream(device, b.at(call, CallWord.STREAM))
            self._guard(b.equal(b.call_pointer(b.read(table, DeviceWord.GET_CONTEXT, POINTER), I32, context), 0))
            wanted = b.read(table, DeviceWord.CONTEXT)
            with b.if_then(b.not_(b.equal(b.load(context, typ=I64), wanted)), likely=False):
                self._guard(b.equal(b.call_pointer(b.read(table, DeviceWord.PUSH_CONTEXT, POINTER), I32, wanted), 0))
                b.store(table, pushed)
            self._note_capture(table, b.read(call, CallWord.STREAM))
        yield b.load(function, typ=POINTER)
        table = b.load(pushed, typ=POINTER)
        with b.if_then(b.not_null(table), likely=False):
            b.call_pointer(b.read(table, DeviceWord.POP_CONTEXT, POINTER), I32, context)

    def _note_capture(self, table: Any, stream: Any) -> None:
        """The default stream cannot be captured, so a call on it does not ask."""
        b = self.b
        with b.if_then(b.and_(b.not_(b.equal(stream, 0)), b.equal(b.read(table, DeviceWord.WAS_CAPTURED), 0))):
            status = b.variable(I32(0))
            code = b.call_pointer(b.read(table, DeviceWord.IS_CAPTURING, POINTER), I32, stream, status)
            with b.if_then(b.not_(b.equal(b.or_(code, b.load(status, typ=I32)), 0)), likely=False):
                b.write(table, DeviceWord.WAS_CAPTURED, word(1))

    def _find_stream(self, device: Any, place: Any) -> None:
        b = self.b
        library = b.load(self._library, typ=I64)
        with b.if_else(b.equal(library, Reader.CUPY)) as (cupy, torch):
            with cupy:
                stream = self._object(
                    self._call_with_integers(b.read(self._state, StateWord.CUPY_STREAM, POINTER), device)
                )
                b.store(self._integer_attribute(stream, "ptr"), place)
                self._py("Py_DecRef", stream)
            with torch:
                current = b.field(
                    self._torch(TorchWord.EXCHANGE_API), dlpack.ExchangeApi.current_stream.offset, POINTER
                )
                self._guard(
                    b.equal(b.call_pointer(current, I32, I32(dlpack.CUDA_DEVICE), b.trunc(device, I32), place), 0)
                )

    def _call_with_integers(self, function: Any, *numbers: Any) -> Any:
        objects = [self._py("PyLong_FromLongLong", number) for number in numbers]
        args = self.b.slot(POINTER, len(objects))
        for position, value in enumerate(objects):
            self.b.write(args, position, value)
        result = self._py("PyObject_Vectorcall", function, args, word(len(objects)), POINTER(None))
        for value in objects:
            self._py("Py_DecRef", value)
        return result

    def _fail(self, status: Any, call: Any) -> None:
        """Python turns the status into a function that takes the arguments, and raises the error or does the call."""
        b = self.b
        details = (b.sext(status, I64), b.ptrtoint(call, I64), b.load(self._device, typ=I64))
        handler = self._call_with_integers(self._py("PyTuple_GetItem", self._self, word(2)), *details)
        with b.if_then(b.not_null(handler)):
            result = self._py("PyObject_Vectorcall", handler, self._args, self._count, POINTER(None))
            self._py("Py_DecRef", handler)
            b.ret(result)
        b.ret(POINTER(None))

    def _return(self, kind: Any, call: Any) -> None:
        b = self.b
        for case, function, dtype in (
            (ResultKind.SIGNED, "PyLong_FromLongLong", I64),
            (ResultKind.UNSIGNED, "PyLong_FromUnsignedLongLong", I64),
            (ResultKind.FLOAT, "PyFloat_FromDouble", F64),
            (ResultKind.BOOL, "PyBool_FromLong", I64),
        ):
            with b.if_then(b.equal(kind, case), likely=False):
                b.ret(self._py(function, b.read(call, CallWord.RESULT, dtype)))
        self._py("Py_IncRef", none := b.read(self._state, StateWord.NONE, POINTER))
        b.ret(none)
