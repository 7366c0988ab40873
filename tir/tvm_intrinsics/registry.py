"""Tensor intrinsics: what a piece of code computes, and the code that is to do it in its place."""

from dataclasses import dataclass
from typing import ClassVar, Literal, overload

from tir.errors import ScheduleError, did_you_mean, entry_point
from tir.ir import PrimFunc, structural_equal
from tir.tvm_intrinsics.cuda import BUILT_IN


class UnknownIntrinsicError(ScheduleError, ValueError):
    """TVM raises a ValueError here."""


@dataclass(frozen=True, eq=False)
class TensorIntrin:
    """`desc` says in plain loops what `impl` does to its buffers. `tensorize` checks the first, and trusts the second.

    Where a buffer has an entry in `orders`, `impl` keeps its elements in another order than `desc` says. Only
    intrinsics that agree on that entry may share the buffer.
    """

    desc: PrimFunc
    impl: PrimFunc
    orders: tuple[str | None, ...] = ()

    _registered: ClassVar[dict[str, "TensorIntrin"]] = {}

    def __post_init__(self) -> None:
        for func in (self.desc, self.impl):
            if not isinstance(func, PrimFunc):
                raise ScheduleError(f"an intrinsic is made of two PrimFuncs, not of a {type(func).__name__}")
            if len(func.buffers) != len(func.params):
                raise ScheduleError(f"each parameter of the intrinsic `{func.name}` must be a buffer", func)
        described, implemented = (
            [(each.dtype, each.scope(), each.shape) for each in func.buffers] for func in (self.desc, self.impl)
        )
        if not structural_equal(described, implemented, map_free_vars=True):
            reason = f"the buffers of `{self.desc.name}` and `{self.impl.name}` differ in number, type, scope or shape"
            raise ScheduleError(reason, self.impl)

    @staticmethod
    @entry_point
    def register(name: str, desc: PrimFunc, impl: PrimFunc, override: bool = False) -> None:
        if not isinstance(name, str):
            raise ScheduleError(f"the name of an intrinsic is a string, not {name!r}")
        if not override and (name in TensorIntrin._registered or name in BUILT_IN):
            raise ScheduleError(f"there is an intrinsic {name!r} already", hint="pass override=True to replace it")
        TensorIntrin._registered[name] = TensorIntrin(desc, impl)

    @overload
    @staticmethod
    def get(name: str, allow_missing: Literal[False] = False) -> "TensorIntrin": ...
    @overload
    @staticmethod
    def get(name: str, allow_missing: bool) -> "TensorIntrin | None": ...
    @staticmethod
    @entry_point
    def get(name: str, allow_missing: bool = False) -> "TensorIntrin | None":
        registered = TensorIntrin._registered
        if not isinstance(name, str):
            raise UnknownIntrinsicError(f"an intrinsic is given by its name, not as a {type(name).__name__}")
        if name in BUILT_IN and name not in registered:
            registered[name] = TensorIntrin(*BUILT_IN[name]())
        if name not in registered and not allow_missing:
            hint = did_you_mean(name, [*registered, *BUILT_IN]) or "register it with tir.TensorIntrin.register"
            raise UnknownIntrinsicError(f"there is no tensor intrinsic {name!r}", hint=hint)
        return registered.get(name)
