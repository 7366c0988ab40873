"""A program that is built for the device of its arguments, and allocates its outputs."""

import functools
import keyword
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tir.codegen.build import build
from tir.codegen.module import Module
from tir.errors import TirError, entry_point
from tir.ir import IRModule, PrimFunc, Target, Var, walk
from tir.ir.function import as_module
from tir.runtime.arguments import CPU, Array, describe_all
from tir.runtime.arrays import allocator, library_of
from tir.script.eager import Returned
from tir.tools.jit.dispatch import CallDispatcher, Dispatched, Launch, make_launch
from tir.tools.jit.keys import readers
from tir.tools.jit.shapes import output_shapes, place_of
from tir.tools.tune import Tuned
from tir.transforms.targets import TargetLike

_ALIGNMENT = 16  # What a tile kernel expects of its arrays,
_UNALIGNED = "tir.unaligned"  # unless it has this attribute, which its refusal names.


class Kernel(Dispatched):
    """One specialisation. A call takes the parameters of `func` that are no outputs, by position or by name.

    If it has been tuned, `tuned` is what `tir.tune` gave, and `config` the winner's configuration.
    """

    def __init__(
        self, program: PrimFunc | IRModule, outputs: Sequence[int], returned: Returned, target: TargetLike | None,
        fast_math: bool,
    ) -> None:  # fmt: skip
        self.program, self.outputs, self.returned = program, tuple(outputs), returned
        self.target, self.fast_math = target, fast_math
        self.func: PrimFunc = as_module(program)["main"]
        self.tuned: Tuned | None = None
        self.search: Callable[[Sequence[Any] | None], Self] | None = None  # Gives the winner, until it has been run.
        self.inputs = tuple(at for at in range(len(self.func.params)) if at not in self.outputs)
        self._modules: dict[tuple[bool, bool], Module] = {}  # By whether the arrays are on a GPU, and aligned.
        self._dispatcher = self.dispatcher(returned)
        self._call = self._dispatcher.call

    @property
    def config(self) -> Any:
        return self.tuned and self.tuned.config

    def dispatcher(self, returned: Returned) -> CallDispatcher:
        buffers = self.func.buffer_map
        names = [buffers.get(self.func.params[at], self.func.params[at]).name for at in self.inputs]
        if len(set(names)) < len(names) or not all(n.isidentifier() and not keyword.iskeyword(n) for n in names):
            names = [f"argument{at}" for at in range(len(names))]

        def miss(given: dict[str, Any], more: tuple[Any, ...], extra: dict[str, Any]) -> Any:
            inputs = self._inputs(given, more, extra)
            if is_traced(inputs):
                return call_as_op(self, inputs)
            launch = self.launch(inputs, len(names), range(len(names)), returned)
            dispatcher.remember(given, launch, integers=self.has_scalar_sizes)
            return launch(*inputs)

        dispatcher = CallDispatcher(names, (), names, miss, readers("shape", "values"))
        return dispatcher

    def resolve(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple["Kernel", list[Any]]:
        """The kernel that a call would launch, and its inputs."""
        return self, self._inputs(*self._dispatcher.bind(args, keywords))

    def _inputs(self, given: dict[str, Any], more: Sequence[Any], extra: Mapping[str, Any]) -> list[Any]:
        self._dispatcher.refuse_surplus(self.func.name, more, extra)
        require_all(self.func.name, self._dispatcher.names, given)
        return self._dispatcher.values(given)

    @functools.cached_property
    def has_scalar_sizes(self) -> bool:
        """Whether the shape of an output may depend on a scalar argument."""
        buffers = self.func.buffer_map
        used = {var for at in self.outputs for size in buffers[self.func.params[at]].shape for var in walk(size, Var)}
        return bool(used) and any(var in used for var in self.func.params)

    def place(self, inputs: Sequence[Any]) -> tuple[str, int]:
        target = self.func.target if self.target is None else Target.of(self.target)
        return place_of(inputs, is_for_host=target is None or target.device != "cuda")

    def target_on(self, device: int) -> TargetLike | None:
        return self.target or ("cuda" if device != CPU and self.func.target is None else None)

    def module_on(self, device: int, is_aligned: bool = True) -> Module:
        """The build for arrays on this device. Two threads may both make it, and then use the same one."""
        key = device != CPU and self.target is None, is_aligned
        if key not in self._modules:
            program = self.program if is_aligned else for_any_alignment(self.program)
            self._modules.setdefault(key, build(program, self.target_on(device), fast_math=self.fast_math))
        return self._modules[key]

    @property
    def module(self) -> Module:
        """What `tir.build` has given last, or gives now for the target."""
        return [*self._modules.values()][-1] if self._modules else self.module_on(self.place(())[1])

    def allocators(self, inputs: Sequence[Any]) -> list[Callable[[], Any]]:
        params, buffers = self.func.params, self.func.buffer_map
        outputs = [buffers[params[at]] for at in self.outputs]
        given = {params[at]: value for at, value in zip(self.inputs, inputs, strict=True)}
        shapes, place = output_shapes(self.func, given, outputs), self.place(inputs)
        return [allocator(*place, shape, each.dtype) for each, shape in zip(outputs, shapes, strict=True)]

    def in_order(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """As the parameters of `func` are."""
        by_position = dict(zip((*self.inputs, *self.outputs), (*inputs, *outputs), strict=True))
        return [by_position[at] for at in range(len(by_position))]

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """For the module, with new outputs."""
        return self.in_order(inputs, [allocate() for allocate in self.allocators(inputs)])

    def keep(self, tuned: Tuned, device: int, is_aligned: bool) -> None:
        self.tuned, self._modules[device != CPU and self.target is None, is_aligned] = tuned, tuned.module

    def tune(self, inputs: Sequence[Any] | None) -> None:
        """Become the fastest candidate, if that has yet to be chosen."""
        if (search := self.search) is not None:
            own = {"_dispatcher": self._dispatcher, "_call": self._call}
            vars(self).update(vars(search(inputs)) | own)

    @entry_point
    def launch(
        self, inputs: Sequence[Any], count: int, sources: Sequence[int | Callable[[], Any]], returned: Returned
    ) -> Launch:
        """What calls the module on arrays like `inputs`, each of which it gets from its source. See `make_launch`."""
        self.tune(inputs)
        operands, device = self.in_order(sources, self.allocators(inputs)), self.place(inputs)[1]

        def recover(error: TirError, *arguments: Any) -> Any:
            if _UNALIGNED not in error.message:
                raise error
            return self.module_on(device, is_aligned=False)(*arguments)

        return make_launch(self.module_on(device)["main"], count, operands, returned, recover)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.program, self.outputs, self.returned, self.target, self.fast_math)

    def __repr__(self) -> str:
        return f"<tir kernel {self.func.name}({', '.join(self._dispatcher.names)})>"


def outputs_at(func: PrimFunc, out_idx: int | Sequence[int] | None) -> tuple[tuple[int, ...], Returned]:
    """The positions that `out_idx` names, and how they are returned: one bare, and several as a tuple."""
    listed = [] if out_idx is None else list(out_idx) if isinstance(out_idx, list | tuple | range) else [out_idx]
    count, positions = len(func.params), []
    for index in listed:
        if not isinstance(index, numbers.Integral) or not -count <= int(index) < count:
            raise TirError(f"`out_idx` has {index!r}, but `{func.name}` has {count} parameters", at=func)
        param = func.params[position := int(index) % count]
        if param not in func.buffer_map or position in positions:
            raise TirError(f"`out_idx` names `{param.name}`, which is no array or is named twice", at=param)
        positions.append(position)
    return tuple(positions), tuple(positions) if len(positions) > 1 else next(iter(positions), None)


def is_misaligned(arguments: Sequence[Any]) -> bool:
    return any(isinstance(each, Array) and each.address % _ALIGNMENT for each in describe_all(arguments))


def for_any_alignment(program: PrimFunc | IRModule) -> IRModule:
    module = as_module(program)
    return module.with_functions([func.with_attr(_UNALIGNED, True) for func in module.values()])


def require_all(subject: str, names: Sequence[str], given: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in given]:
        raise TirError(f"`{subject}` is missing its argument `{missing[0]}`", hint=f"it takes {', '.join(names)}")


def is_traced(inputs: Sequence[Any]) -> bool:
    """Whether torch is tracing the call outside Dynamo, as it does a backward formula."""
    return any(library_of(each) == "torch" and type(each).__module__.startswith("torch._subclasses") for each in inputs)


def call_as_op(kernel: Kernel, inputs: Sequence[Any]) -> Any:
    from tir.tools.jit import in_torch

    return in_torch.call(kernel, inputs)
