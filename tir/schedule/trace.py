"""The record of what was done to a schedule. It prints as Python, goes to JSON and back, and replays."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_origin

import numpy as np

from tir.errors import ScheduleError, did_you_mean, entry_point
from tir.ir import Buffer, Expr, Var, ops, serialization, substitute, walk
from tir.ir.print_expr import as_tuple, number, quote
from tir.schedule.index_map import IndexMap, bind_indices, substitute_promoting
from tir.schedule.state import BlockRV, Handle, LoopRV

# The parameters that take the results of earlier instructions. The others are an instruction's attributes.
_INPUTS = {"block", "loop", "block_or_loop", "scope_block", "target", "consumer_blocks", "factors", "ann_val"}
_DECISION = "decision"
_POSTPROCESSING = "EnterPostproc"


class InstructionKind:
    """A method of `Schedule`, under TVM's name: "GetLoops" for `get_loops`. A pure one leaves the program as it is."""

    _known: ClassVar[dict[str, "InstructionKind"]] = {}

    def __init__(self, method: Callable[..., Any], is_pure: bool) -> None:
        self.method, self.is_pure = method.__name__, is_pure
        self.name = self.method.title().replace("_", "").replace("Rfactor", "RFactor")
        parameters = [each for each in inspect.signature(method).parameters.values() if each.name != "self"]
        self._signature = inspect.Signature(parameters)
        self._starred = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
        self._inputs = [each.name for each in parameters if each.name in (*_INPUTS, self._starred)]
        self._attrs = [each.name for each in parameters if each.name not in (*self._inputs, _DECISION)]
        # The items of this last input are inputs themselves.
        self._is_spread = any(name in ("factors", self._starred) for name in self._inputs)
        self._gives_list = get_origin(inspect.signature(method).return_annotation) is list
        self._known[self.name] = self

    @staticmethod
    def get(name: str) -> "InstructionKind":
        if name not in InstructionKind._known:
            raise ScheduleError(f"there is no instruction {name!r}", hint=did_you_mean(name, InstructionKind._known))
        return InstructionKind._known[name]

    def _operands(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """The inputs and the attributes of a call."""
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        inputs = [call.arguments[name] for name in self._inputs]
        if self._is_spread:
            inputs[-1:] = inputs[-1]
        return inputs, [call.arguments[name] for name in self._attrs]

    def _arguments(self, inputs: Sequence[Any], attrs: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The way back, to positional and keyword arguments. An attribute that is left off keeps its default."""
        count = len(self._inputs)
        listed = [*inputs[: count - 1], list(inputs[count - 1 :])] if self._is_spread else inputs
        if len(listed) != count or len(attrs) > len(self._attrs):
            raise ScheduleError(f"{self.name} takes the inputs {self._inputs} and the attributes {self._attrs}")
        given = dict(zip((*self._inputs, *self._attrs), (*listed, *attrs), strict=False))
        named = {name: given[name] for name in self._signature.parameters if name in given and name != self._starred}
        return given.get(self._starred or "", []), named


@dataclass(eq=False, repr=False)
class Instruction:
    """One call. Its outputs are handles, or variables that stand for sampled numbers."""

    kind: InstructionKind
    inputs: Sequence[Any]
    attrs: Sequence[Any]
    outputs: Sequence[Any]

    def __repr__(self) -> str:
        return _as_python(self, {}, None)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """An argument with `function` applied to each part that is not a collection."""
    match value:
        case tuple():
            return tuple(map_leaves(item, function) for item in value)
        case list() | range() | np.ndarray() | Iterator():
            return [map_leaves(item, function) for item in value]
        case dict():
            return {key: map_leaves(item, function) for key, item in value.items()}
        case IndexMap():
            return IndexMap(value.initial_indices, map_leaves(value.final_indices, function))
    return function(value.item() if isinstance(value, np.generic) else value)


class _Watched:
    """A function of indices. Only the primitive knows how many, so what it is called with is noted for the trace."""

    def __init__(self, function: Callable[..., Any], resolve: Callable[[Any], Any]) -> None:
        self.__wrapped__, self._resolve = function, resolve
        self.seen: IndexMap | None = None

    def __call__(self, *first: Expr, **last: Expr) -> Any:
        indices = (*first, *last.values())
        position = [Var(f"i{at}", index.dtype) for at, index in enumerate(indices)]
        call = bind_indices(self.__wrapped__, position)
        index_map = IndexMap(position, self.__wrapped__(*call.args, **call.kwargs))
        self.seen = self.seen or index_map  # A primitive may call it again with wider indices, and will in a replay.
        return map_leaves(index_map(*indices), self._resolve)


class Arguments:
    """The arguments of a call, as its method is to see them and as its instruction is to keep them."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], sampled: Mapping[Var, int]) -> None:
        self._sampled = sampled
        self._given = map_leaves((list(args), dict(kwargs)), self._watched)
        self.args, self.kwargs = map_leaves(self._given, self._resolved)

    def _watched(self, value: Any) -> Any:
        return _Watched(value, self._resolved) if callable(value) else value

    def _resolved(self, value: Any) -> Any:
        return with_sampled_values(value, self._sampled) if isinstance(value, Expr) else value

    def instruction(self, kind: InstructionKind, result: Any) -> Instruction:
        def kept(value: Any) -> Any:
            return value.seen if isinstance(value, _Watched) else value.name if isinstance(value, Buffer) else value

        inputs, attrs = kind._operands(*map_leaves(self._given, kept))
        return Instruction(kind, inputs, attrs, _as_outputs(result))


def with_sampled_values(expr: Expr, sampled: Mapping[Var, int]) -> Expr | int:
    """A number, if nothing else in it varies."""
    values = {var: ops.as_expr(sampled[var]) for var in walk(expr, Var) if var in sampled}
    result = substitute_promoting(expr, values) if values else expr
    return constant if values and (constant := ops.constant_value(result)) is not None else result


def _as_outputs(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list) else [] if result is None else [result]


class Trace:
    """Instructions in order, and what each of the sampling ones among them decided."""

    def __init__(self, insts: Iterable[Instruction] = (), decisions: Mapping[Instruction, Any] | None = None) -> None:
        self.insts, self.decisions = list(insts), dict(decisions or {})

    def append(self, inst: Instruction, decision: Any = None) -> None:
        self.insts.append(inst)
        if decision is not None:
            self.decisions[inst] = decision

    def pop(self) -> Instruction | None:
        if not self.insts:
            return None
        self.decisions.pop(self.insts[-1], None)
        return self.insts.pop()

    def get_decision(self, inst: Instruction) -> Any:
        return self.decisions.get(inst)

    def with_decision(self, inst: Instruction, decision: Any, remove_postproc: bool = False) -> "Trace":
        """A copy in which one instruction decides otherwise."""
        return Trace(self._instructions(remove_postproc), {**self.decisions, inst: decision})

    def simplified(self, remove_postproc: bool = False) -> "Trace":
        """Without the pure instructions whose results nothing uses."""
        used: set[int] = set()
        kept = []
        for inst in reversed(self._instructions(remove_postproc)):
            if not inst.kind.is_pure or not used.isdisjoint(map(id, inst.outputs)):
                kept.append(inst)
                map_leaves(
                    [inst.inputs, inst.attrs],
                    lambda leaf: used.update(map(id, walk(leaf, Var) if isinstance(leaf, Expr) else [leaf])),
                )
        return Trace(reversed(kept), {inst: self.decisions[inst] for inst in kept if inst in self.decisions})

    def _instructions(self, remove_postproc: bool) -> list[Instruction]:
        end = _POSTPROCESSING if remove_postproc else None
        return list(itertools.takewhile(lambda inst: inst.kind.name != end, self.insts))

    def _names(self) -> dict[int, str]:
        """By the `id` of each output, since two handles are equal while they stand for one statement."""
        outputs = [output for inst in self.insts for output in inst.outputs if output is not None]
        return {
            id(output): f"{'b' if isinstance(output, BlockRV) else 'l' if isinstance(output, LoopRV) else 'v'}{at}"
            for at, output in enumerate(outputs)
        }

    def as_python(self, remove_postproc: bool = False) -> list[str]:
        """A statement for each instruction, which applies it to `sch`."""
        names = self._names()
        return [_as_python(inst, names, self.get_decision(inst)) for inst in self._instructions(remove_postproc)]

    def __repr__(self) -> str:
        return "\n    ".join(["def apply_trace(sch: tir.Schedule) -> None:", *(self.as_python() or ["pass"])])

    def show(self) -> None:
        print(self)

    @entry_point
    def apply_to_schedule(
        self, sch: Any, remove_postproc: bool = False, decision_provider: Callable[..., Any] | None = None
    ) -> None:
        """Make the same calls. `decision_provider(inst, inputs, attrs, decision)` may decide otherwise.

        Where there is no decision, the schedule samples one. A size of the function is known by its name.
        """
        funcs = sch.mod.values()
        own = dict.fromkeys(var for func in funcs for var in (*func.params, *func.sizes))
        sizes = {var.name: var for var in own}
        results: dict[int, Any] = {}

        def translated(value: Any, bound: Sequence[Var]) -> Any:
            if not isinstance(value, Expr):
                return results.get(id(value), value)
            free = [var for var in walk(value, Var) if var not in own and not any(var is each for each in bound)]
            values = {var: results.get(id(var), sizes.get(var.name, var)) for var in free}
            if not isinstance(value, Var) and any(each is None for each in values.values()):
                raise ScheduleError(f"`{value}` needs the outermost factor of a loop whose extent is symbolic here")
            return substitute_promoting(value, values)

        def operand(value: Any) -> Any:
            bound = value.initial_indices if isinstance(value, IndexMap) else ()
            return map_leaves(value, lambda leaf: translated(leaf, bound))

        for inst in self._instructions(remove_postproc):
            inputs, attrs = (list(map(operand, operands)) for operands in (inst.inputs, inst.attrs))
            decision = self.get_decision(inst)
            if decision_provider is not None:
                decision = decision_provider(inst, inputs, attrs, decision)
            args, kwargs = inst.kind._arguments(inputs, attrs)
            kwargs.update({} if decision is None else {_DECISION: decision})
            outputs = _as_outputs(getattr(sch, inst.kind.method)(*args, **kwargs))
            if len(outputs) != len(inst.outputs):
                counts = f"{len(outputs)} results here, and gave {len(inst.outputs)} when it was recorded"
                raise ScheduleError(f"`{inst.kind.method}` gives {counts}")
            results.update((id(old), new) for old, new in zip(inst.outputs, outputs, strict=True) if old is not None)

    def as_json(self, remove_postproc: bool = False) -> list[Any]:
        """`[[[kind, inputs, attrs, outputs], ...], [[position, decision], ...]]`, for `json.dumps`."""
        names, insts = self._names(), self._instructions(remove_postproc)
        rows = [
            [
                inst.kind.name,
                _as_json(inst.inputs, names, is_input=True),
                _as_json(inst.attrs, names, is_input=False),
                [names.get(id(output)) for output in inst.outputs],
            ]
            for inst in insts
        ]
        return [rows, [[at, self.decisions[inst]] for at, inst in enumerate(insts) if inst in self.decisions]]

    @staticmethod
    @entry_point
    def apply_json_to_schedule(json_obj: Any, sch: Any) -> None:
        results: dict[str, Any] = {}
        insts = []
        try:
            rows, decided = json_obj
            for name, inputs, attrs, outputs in rows:
                operands = _from_json(inputs, results, is_input=True), _from_json(attrs, results, is_input=False)
                results |= {each: Var(each) if each.startswith("v") else Handle() for each in outputs if each}
                insts.append(Instruction(InstructionKind.get(name), *operands, list(map(results.get, outputs))))
            decisions = {insts[at]: decision for at, decision in decided}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ScheduleError(f"this is not what `Trace.as_json` gives: {error!r}") from None
        Trace(insts, decisions).apply_to_schedule(sch)


def _with_names(value: Any, names: Mapping[int, str]) -> Any:
    """With each sampled variable called what the trace calls it."""
    if not isinstance(value, Expr):
        return value
    return substitute(value, {var: var.copy(name=names[id(var)]) for var in walk(value, Var) if id(var) in names})


def _as_python(inst: Instruction, names: Mapping[int, str], decision: Any) -> str:
    def text(value: Any) -> str:
        match value:
            case list():
                return f"[{', '.join(map(text, value))}]"
            case tuple():
                return as_tuple(map(text, value))
            case Handle():
                return names.get(id(value), "_")
            case str():
                return quote(value)
            case float():
                return number(value)
        return repr(value)

    args, kwargs = map_leaves(inst.kind._arguments(inst.inputs, inst.attrs), lambda leaf: _with_names(leaf, names))
    kwargs.update({} if decision is None else {_DECISION: decision})
    arguments = [*map(text, args), *(f"{name}={text(value)}" for name, value in kwargs.items())]
    targets = ", ".join(names.get(id(output), "_") for output in inst.outputs)
    assignment = f"{targets}{',' * (inst.kind._gives_list and len(inst.outputs) == 1)} = " if targets else ""
    return f"{assignment}sch.{inst.kind.method}({', '.join(arguments)})"


def _as_json(value: Any, names: Mapping[int, str], is_input: bool) -> Any:
    """Among the inputs, a bare string names an output, and so a string of the user's has quotes of its own."""
    if is_input and id(value) in names:
        return names[id(value)]
    match value:
        case list():
            return [_as_json(item, names, is_input) for item in value]
        case tuple():
            return {"tuple": _as_json(list(value), names, is_input)}
        case dict():
            return {"dict": {key: _as_json(item, names, is_input) for key, item in value.items()}}
        case str() if is_input:
            return f'"{value}"'
        case Expr() | IndexMap():
            held: Any = map_leaves(value, lambda leaf: _with_names(leaf, names))
            held = (held.initial_indices, held.final_indices) if isinstance(held, IndexMap) else held
            positions = serialization.Positions()
            return {"ir": [serialization.flatten(held, positions), len(positions.spans)]}
        case Handle():
            raise ScheduleError(f"`{value.name}` is not the result of an instruction of this trace")
    return value


def _from_json(value: Any, results: Mapping[str, Any], is_input: bool) -> Any:
    def with_results(leaf: Any) -> Any:
        if not isinstance(leaf, Expr):
            return leaf
        return substitute(leaf, {var: results[var.name] for var in walk(leaf, Var) if var.name in results})

    match value:
        case list():
            return [_from_json(item, results, is_input) for item in value]
        case {"tuple": items}:
            return tuple(_from_json(items, results, is_input))
        case {"dict": items}:
            return {key: _from_json(item, results, is_input) for key, item in items.items()}
        case {"ir": [table, count]}:
            held = serialization.restore(table, [None] * count)  # type: ignore[list-item]
            return map_leaves(IndexMap(*held) if isinstance(held, tuple) else held, with_results)
        case str() if is_input:
            return value[1:-1] if value.startswith('"') else results[value]
    return value
