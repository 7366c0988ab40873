"""Functions and modules."""

import keyword
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any

import numpy as np

from tir.errors import TirError
from tir.ir.buffer import Buffer, BufferRegion, Range
from tir.ir.dtype import BOOL, INT32, VOID, DType
from tir.ir.expr import Expr, IntImm, StringImm, Var
from tir.ir.node import Attribute, Attributes, Binds, Label, Node, Scoped, node
from tir.ir.stmt import Reducer, Seq
from tir.ir.target import Target

# The attributes that the compiler itself reads or sets.
GLOBAL_SYMBOL = "global_symbol"  # The function can be called from outside the module.
TARGET = "target"
NO_ALIAS = "tir.noalias"
IS_KERNEL = "tir.is_global_func"  # TVM also marks a function for the CPU so, if another back end calls it.
CALLING_CONV, KERNEL_LAUNCH = "calling_conv", 2  # TVM's mark of a kernel whose calls have become launches.
LAUNCH_PARAMS = "tir.kernel_launch_params"  # For TVM, the axes whose extents follow the arguments of a launch,
DYNAMIC_SHARED = "tir.use_dyn_shared_memory"  # and last among them, this for the bytes of dynamic shared memory.
RESTRICT = "tir.restrict"  # The positions of a kernel's parameters that `DeviceRegion.restrict` named.
IS_SCHEDULED = "tir.is_scheduled"  # `build` runs the loops as they stand.
READS_UNALIGNED = "tir.reads_unaligned"  # On the CPU, an array that it only reads may start at any byte.
IN_BOUNDS = "tir.in_bounds"  # It has all the checks that it needs, so `build` adds none.
RULE = "tir.rule"  # The automatic schedule that made a kernel.
RULES = "tir.rules"  # Those that made the parts of a function.
NEARLY_SERIAL = "tir.nearly_serial"  # Why an automatic kernel has few threads for its work. `build` warns with it.
READ_ONCE = "tir.read_once"  # A region's pointers, then its kernel's positions, that take streaming loads.
PLAIN_STORES = "tir.plain_stores"  # NVRTC may split a kernel's wide stores, and move other code past them.
CLUSTER = "tir.cluster"  # The size of a thread block cluster, along blockIdx.x.
OWN_BARRIERS = "tir.own_barriers"  # ThreadSync inserts no barriers.
STARTS_EARLY = "tir.starts_early"  # Programmatic dependent launch: it overlaps the end of the kernel before it.
MIN_BLOCKS = "tir.min_blocks_per_sm"  # The occupancy to limit registers for, as in `__launch_bounds__`.
CUDA_SOURCES = "tir.cuda_sources"  # The texts of `T.import_source`, whose functions any kernel of the module may call.
PACKED_PARAMS = "tir.packed_params"  # The names of the arguments that a packed function unpacks.
UNFINISHED = "tir.unfinished_schedule"  # Why the function cannot be built as its schedule has left it.
OVERLAP_RULES = "tir.overlap_rules"  # The arrays that must not alias, as the `OverlapRules` analysis writes them.


def as_attribute(value: Any) -> Attribute:
    """The one form in which an attribute is held, so that `True` equals `T.bool(True)` and a list a tuple."""
    match value:
        case IntImm() if value.dtype in (BOOL, INT32):
            return bool(value.value) if value.dtype is BOOL else value.value
        case StringImm():
            return value.value
        case np.generic():
            return value.item()
        case str():
            return str(value)
        case None | bool() | int() | float() | Expr() | Buffer() | BufferRegion() | Range() | Reducer() | Target():
            return value
        case list() | tuple():
            return tuple(as_attribute(item) for item in value)
        case Mapping() if all(isinstance(key, str) for key in value):
            items = {_classic_key(key): as_attribute(item) for key, item in value.items()}
            return dict(sorted(items.items(), key=lambda item: item[0]))
    raise TirError(
        f"an attribute cannot hold {value!r}",
        hint="attributes hold numbers, strings, expressions, targets, and lists and string-keyed dicts of these",
    )


def _classic_key(key: str) -> str:
    return "tir." + key.removeprefix("tirx.") if key.startswith("tirx.") else str(key)


def is_for_cpu(target: Target | None) -> bool:
    """TVM's "c" counts too, though tir cannot build it."""
    return target is not None and target.kind in ("llvm", "c")


@node
class PrimFunc(Node):
    """A function of loops over buffers.

    A parameter that is the `data` of one of `buffers` takes an array. `sizes` are the variables in those
    buffers' layouts that get their values from the arrays.
    """

    name: Label[str]
    params: Binds[tuple[Var, ...]]
    sizes: Binds[tuple[Var, ...]]
    buffers: Binds[tuple[Buffer, ...]]
    body: Scoped[Seq]
    return_type: DType = VOID
    attrs: Scoped[Attributes] = field(default_factory=dict)

    @property
    def buffer_map(self) -> dict[Var, Buffer]:
        """The buffer of each parameter that takes an array."""
        return {buffer.data: buffer for buffer in self.buffers}

    @property
    def is_kernel(self) -> bool:
        return bool(self.attrs.get(IS_KERNEL)) and not is_for_cpu(self.target)

    @property
    def target(self) -> Target | None:
        target = self.attrs.get(TARGET)
        return None if target is None else Target.of(target)

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> "PrimFunc":
        """This function with one attribute set, or with all those of a dict."""
        if not isinstance(key, str | Mapping):
            raise TirError(f"the key of an attribute is a string, not {key!r}")
        added = as_attribute({key: value} if isinstance(key, str) else key)
        return self.copy(attrs=as_attribute({**self.attrs, **added}))

    def without_attr(self, key: str) -> "PrimFunc":
        return self.copy(attrs={name: value for name, value in self.attrs.items() if name != _classic_key(key)})

    if TYPE_CHECKING:  # `tir.ir.methods` defines it.

        def specialize(self, values: Mapping[Any, Any]) -> "PrimFunc": ...

    def __call__(self, *args: Any) -> Any:
        raise TirError(
            f"`{self.name}` is a program, and has to be built before it is called",
            hint=f'call tir.build({self.name}, target="llvm")(...) or tir.interpret({self.name}, ...); '
            "to call it from script, put both functions in an I.ir_module",
        )


# A class or its instances give these a meaning of their own.
_RESERVED_MEMBERS = {*dir(type), "__classcell__", "__debug__", "__getattr__", "__slots__", "__weakref__"} - {"mro"}


def is_function_name(name: object) -> bool:
    """Whether `def name` in a class makes a member of just that name."""
    if not isinstance(name, str) or keyword.iskeyword(name) or name in _RESERVED_MEMBERS:
        return False
    return name.isidentifier() and unicodedata.is_normalized("NFKC", name)


class IRModule(Mapping[str, PrimFunc]):
    """Functions that may call each other, by name."""

    def __init__(self, functions: Mapping[str, PrimFunc] | None = None, attrs: Mapping[str, Any] | None = None) -> None:
        if not isinstance(functions, Mapping | None):
            raise TirError(f"an IRModule is made from a dict of names and functions, not a {type(functions).__name__}")
        if not isinstance(attrs, Mapping | None):
            raise TirError(f"the attributes of an IRModule are a dict, not {attrs!r}")
        self.functions: dict[str, PrimFunc] = {}
        self.attrs: Attributes = as_attribute(attrs or {})
        for name, func in (functions or {}).items():
            if not is_function_name(name):
                raise TirError(f"a function of a module needs a Python name, not {name!r}")
            if not isinstance(func, PrimFunc):
                raise TirError(f"`{name}` must be a PrimFunc, not a {type(func).__name__}")
            self.functions[name] = func if func.name == name else func.copy(name=name)

    @staticmethod
    def from_expr(func: PrimFunc) -> "IRModule":
        """A module of one function, under its own name, or under "main" if it is private."""
        is_public = isinstance(func, PrimFunc) and GLOBAL_SYMBOL in func.attrs
        symbol = func.attrs[GLOBAL_SYMBOL] if is_public else "main"
        return IRModule({symbol if is_function_name(symbol) else func.name: func})

    def with_functions(self, functions: list[PrimFunc]) -> "IRModule":
        return IRModule({func.name: func for func in functions}, self.attrs)

    def same_as(self, other: object) -> bool:
        """TVM's way to write `self is other`."""
        return self is other

    def entries(self) -> list[PrimFunc]:
        """The functions that a user can call: the public ones, or else "main" or the first."""
        hosts = [func for func in self.functions.values() if not func.is_kernel]
        public = [func for func in hosts if GLOBAL_SYMBOL in func.attrs]
        return public or [func for func in hosts if func.name == "main"] or hosts[:1]

    def __getitem__(self, name: str) -> PrimFunc:
        """The function of this name. "main" also finds the only entry, whatever it is called."""
        if name in self.functions:
            return self.functions[name]
        if name == "main" and len(entries := self.entries()) == 1:
            return entries[0]
        raise UnknownFunctionError(name, list(self.functions))

    def __setitem__(self, name: str, func: PrimFunc) -> None:
        raise TirError("an IRModule cannot be changed", hint=f"make another: tir.IRModule({{**mod, {name!r}: func}})")

    def __contains__(self, name: object) -> bool:
        return name in self.functions

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def __len__(self) -> int:
        return len(self.functions)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    if TYPE_CHECKING:  # `tir.ir.methods` defines these.

        def script(self) -> str: ...
        def show(self) -> None: ...


class UnknownFunctionError(TirError, KeyError):
    def __init__(self, name: str, known: list[str]) -> None:
        super().__init__(f"the module has no function `{name}`", hint=f"it has {', '.join(known) or 'none'}")

    __str__ = TirError.__str__


def as_module(program: PrimFunc | IRModule) -> IRModule:
    """What a user passed as a program, as a module in which each function keeps its name."""
    if isinstance(program, PrimFunc):
        return IRModule({program.name: program})
    if not isinstance(program, IRModule):
        hint = "decorate the function with @T.prim_func, or read text with tir.script.from_source"
        if hasattr(type(program), "get_tir"):
            hint = "call a jit function, which builds itself, or pass its `get_tir(...)`"
        elif hasattr(type(program), "mod"):
            hint = "pass the schedule's `mod`"
        raise TirError(f"expected a PrimFunc or an IRModule, but got a {type(program).__name__}", hint=hint)
    return program
