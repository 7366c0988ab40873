"""An execution plan: for all the inputs that pass its guards, the allocations and the native calls of a run.

A run fills a list of slots, which starts with the inputs. The kernels are launched by as few launch lists as the peak
of memory allows, mostly one. What depends on the sizes is worked out once for each of them, as a binding.

A plan is linked from a draft, which holds no address. The disk cache keeps that, so that a later process with the same
inputs need not concretize, segment or lower anything.
"""

import array
import dataclasses
import functools
import itertools
import operator
import pickle
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tir.codegen.module import Module
from tir.collection import fewer_collections
from tir.errors import entry_point
from tir.fusion import arrays
from tir.fusion.arrays import Placement, TensorMeta
from tir.fusion.concretization import Concretizer
from tir.fusion.graph import FusionGraph
from tir.fusion.in_place import updated_in_place
from tir.fusion.inputs import symbolic_inputs
from tir.fusion.kernel_calls import lowered_call
from tir.fusion.kernels import BuildOptions, compiled, disk_cache, loader_of
from tir.fusion.lowering import SegmentLowerer
from tir.fusion.memory import Lifetime, stages, workspace_offsets
from tir.fusion.outputs import GeneratorState, GivenInput, Outputs, Result, StoredOutput
from tir.fusion.parameters import ALIGNMENT, Lowered
from tir.fusion.predication import guard_failures
from tir.fusion.records import Records
from tir.fusion.segmenter import SegmentedGroup, segment
from tir.fusion.symints import SizeGuards, function_of, source_of
from tir.fusion.values import Value, numel, view_base
from tir.ir import INT64, UINT8, PrimFunc
from tir.ir.target import Gpu
from tir.runtime.abi import ArgumentWord
from tir.runtime.arguments import Array, describe_all
from tir.runtime.cache import key_of
from tir.runtime.launch_list import Check, Launch, LaunchList, Move

Instruction = Callable[[list[Any]], bool | None]  # It gives True if it finds that the inputs do not fit.

_MAX_BINDINGS = 256


class Segment(NamedTuple):
    """A part of a run. An "alias" segment only makes views or empty arrays, and has no function."""

    scheduler: str
    func: PrimFunc | None = None
    module: Module | None = None

    @property
    def cuda_code(self) -> str:
        return self.module.device_source if self.module else ""


class ExecutionPlan(NamedTuple):
    describe: Callable[[], list[Segment]]
    read_sizes: Callable[[Sequence[Any]], tuple[int, ...]]
    bind: Callable[..., list[Any] | None]  # From those sizes to the slots after the inputs, as they are at the start.
    bindings: dict[tuple[int, ...], list[Any]]
    check: Instruction
    instructions: list[Instruction]
    results: list[int]

    @property
    def segments(self) -> list[Segment]:
        return self.describe()

    def run(self, slots: list[Any]) -> list[Any] | None:
        """`slots` has the inputs. If they do not fit, it is left as it was, nothing is written, and this gives None."""
        count = len(slots)
        try:
            sizes = self.read_sizes(slots)
        except Exception:  # These may be inputs of any other kind.
            return None
        binding = self.bindings.get(sizes) or self._new_binding(sizes, slots)
        if binding is None:
            return None
        slots += binding
        for instruction in self.instructions:
            if instruction(slots):
                del slots[count:]
                return None
        return [slots[slot] for slot in self.results]

    def _new_binding(self, sizes: tuple[int, ...], inputs: list[Any]) -> list[Any] | None:
        """The inputs are checked first, since sizes that are misread could ask for any amount of memory."""
        try:
            binding = self.bind(*sizes)
        except OverflowError:
            return None
        if binding is None or self.check([*inputs, *binding]):
            return None
        if len(self.bindings) >= _MAX_BINDINGS:
            self.bindings.clear()
        self.bindings[sizes] = binding
        return binding


class _Call(NamedTuple):
    """A launch list that is yet to be linked."""

    program: int  # The slot for its address.
    slots: Sequence[int]
    checks: Sequence[Check]
    apart: Sequence[int]
    written: Sequence[int]
    launches: Sequence[tuple[int, int, Sequence[Move]]]  # As a `Launch`, with its segment in place of its function.


class _Draft(NamedTuple):
    """`constants` and the slots of `bound` count from the end of the inputs."""

    schedulers: list[str]  # Of the segments. One that only makes aliases comes last, and has no module.
    input_count: int
    reader: str
    evaluator: str  # It gives the values of the launch lists, and then the arguments for each of `bound`.
    constants: list[Any]  # The first two are left for the address of those values, and for the array itself.
    bound: list[tuple[int, Callable[..., Any]]]
    check: _Call
    instructions: list[Instruction | _Call]
    results: list[int]

    def linked(
        self, modules: Sequence[Module], functions: Callable[[], list[PrimFunc]], placement: Placement
    ) -> ExecutionPlan:
        (like,) = describe_all([placement.allocator(UINT8, (0,), (1,))()])
        constants, first, bound, evaluate = (
            list(self.constants),
            self.input_count,
            self.bound,
            function_of(self.evaluator),
        )

        def native(call: _Call) -> Instruction:
            assert isinstance(like, Array)
            launches = [Launch(modules[at]["main"], count, moves) for at, count, moves in call.launches]
            launch_list = LaunchList(len(call.slots), call.checks, call.apart, call.written, launches, like)
            constants[call.program - first] = launch_list.program
            return _native_call(launch_list, [call.program, first, *call.slots])

        def bind(*sizes: int) -> list[Any] | None:
            if (results := evaluate(*sizes)) is None:
                return None
            binding, values = constants.copy(), array.array("q", results[0])
            binding[:2] = values.buffer_info()[0], values
            for (slot, function), arguments in zip(bound, results[1:], strict=True):
                binding[slot] = function(*arguments)
            return binding

        schedulers, check = self.schedulers, native(self.check)
        describe = functools.cache(
            lambda: [Segment(*x) for x in itertools.zip_longest(schedulers, functions(), modules)]
        )
        steps = [check if x is self.check else native(x) if isinstance(x, _Call) else x for x in self.instructions]
        return ExecutionPlan(describe, function_of(self.reader), bind, {}, check, steps, self.results)


def segmented(
    graph: FusionGraph, given: Sequence[Any], gpu: Gpu | None = None, is_for_all_sizes: bool = False
) -> tuple[Concretizer, Outputs, list[SegmentedGroup]]:
    """`given` has a number or an `TensorMeta` for each input."""
    concretizer = Concretizer(given, gpu)
    concretizer.symbols.is_for_all_sizes = is_for_all_sizes
    concretizer.bind_graph(graph.nodes())
    outputs = Outputs(graph, concretizer)
    guard_failures(concretizer, outputs.roots)
    groups = segment(outputs.roots, concretizer.symbols, gpu is not None)
    return concretizer, outputs, updated_in_place(groups, outputs.roots, concretizer)


@entry_point
@fewer_collections()
def make_plan(
    graph: FusionGraph,
    identity: Any,
    given: Sequence[Any],
    placement: Placement,
    options: BuildOptions,
    is_donated: bool,
) -> ExecutionPlan:
    """`given` is as `read_inputs` gives it. A plan for donated inputs drops each after the stage that last reads it.

    `identity` is a JSON value that stands for the graph and for all else that a plan depends on.
    """
    given = symbolic_inputs(graph, given, guards := SizeGuards())
    # The tuner has entries of its own, which know the device that they were timed on.
    cache = None if options.is_tuned else disk_cache()
    inputs = [dataclasses.replace(x, address=x.address % ALIGNMENT) if isinstance(x, TensorMeta) else x for x in given]
    parts = "plan", identity, repr((inputs, placement[:2], options, is_donated)), placement.target.to_dict()
    if cache and (entry := cache.get(key_of(*parts))):
        draft, loaders, functions = pickle.loads(zlib.decompress(entry))
        modules, read_functions = [load() for load in loaders], functools.partial(pickle.loads, functions)
        return _Draft.linked(draft, modules, read_functions, placement)
    draft, lowered, modules = _PlanBuilder(graph, given, guards, placement, options).draft(is_donated)
    functions = [each.func for each in lowered]
    if cache:
        loaders = list(map(functools.cache(loader_of), modules, (each.origins for each in lowered)))
        # The functions are slow to read, and few callers ask for them.
        cache.put(key_of(*parts), zlib.compress(pickle.dumps((draft, loaders, pickle.dumps(functions))), level=1))
    return draft.linked(modules, lambda: functions, placement)


class _PlanBuilder:
    def __init__(
        self, graph: FusionGraph, given: Sequence[Any], guards: SizeGuards, placement: Placement, options: BuildOptions
    ) -> None:
        self._graph, self._given, self._guards, self._placement = graph, given, guards, placement
        self._options, self._records = options, Records()
        self._concretizer, self._outputs, self._groups = segmented(
            graph, given, placement.target.gpu, options.is_for_all_sizes
        )
        self._written = {node.detail.position for node in graph.updates}
        self._on_cpu = {at for at, node in enumerate(graph.inputs) if node.op == "input" and node.detail.is_cpu}
        self._slots: dict[Hashable, int] = {}
        self._constants: list[Any] = [None, None]
        self._bound: list[tuple[int, Callable[..., Any], tuple[Any, ...]]] = []
        self._instructions: list[Instruction | _Call] = []

    def draft(self, is_donated: bool) -> tuple[_Draft, list[Lowered], list[Module]]:
        values, lower = self._concretizer, SegmentLowerer(self._concretizer.symbols, self._placement.target.is_gpu)
        lowered = [lowered_call(values, x.members[0]) if x.is_kernel_call else lower(x) for x in self._groups]
        modules = compiled(lowered, self._placement.target, self._options)
        inputs = {at: None for at in range(len(self._given)) if at not in self._on_cpu}
        check = self._call(list(inputs), [], is_checked=True)
        self._seed_and_offset = self._new_slot((0, 0))
        if increment := self._concretizer.philox_increment:
            self._instructions.append(check)  # Only a plan that fits may advance the generator.
            next_state = self._bound_slot(functools.partial, self._placement.next_philox_state, increment)
            self._seed_and_offset = self._made(next_state)
        # A CPU scalar may be a view of an input that is written, so all are read before the first stage.
        for argument in (each for function in lowered for each in function.arguments):
            if isinstance(argument, Value) and argument.op == "argument":
                self._slot(argument)
        lifetimes = self._lifetimes(lowered, is_donated)
        for stage in list(stages(len(lowered), lifetimes.values())) or [range(0)]:
            self._add_stage(stage, lowered, lifetimes, {} if stage.start else inputs)
        results = [self._result(result) for result in self._outputs.results]
        schedulers = list(map(_scheduler, self._groups, modules))
        if not lowered or any(isinstance(result, StoredOutput) and result.layout for result in self._outputs.results):
            schedulers.append("alias")
        first, reader = len(self._given), self._guards.reader()
        evaluator = self._guards.evaluator([tuple(self._records.values), *(sizes for _, _, sizes in self._bound)])
        bound = [(slot - first, function) for slot, function, _ in self._bound]
        draft = _Draft(schedulers, first, reader, evaluator, self._constants, bound, check, self._instructions, results)
        return draft, lowered, modules

    def _lifetimes(self, lowered: Sequence[Lowered], is_donated: bool) -> dict[Value, Lifetime]:
        results = self._outputs.results
        returned = {result.base for result in results if isinstance(result, StoredOutput)}
        returned_inputs = {result.position for result in results if isinstance(result, GivenInput)}
        uses: dict[Value, list[int]] = {}
        for at, function in enumerate(lowered):
            for each in filter(_is_array, function.arguments):
                uses.setdefault(_holder(each), []).append(at)
        lifetimes = {}
        for value, launches in uses.items():
            is_input = value.op == "input"
            stays = value in returned or (is_input and (not is_donated or value.detail.position in returned_inputs))
            first, last = -1 if is_input else launches[0], len(lowered) if stays else launches[-1]
            lifetimes[value] = Lifetime(first, last, numel(value) * value.dtype.bytes)
        return lifetimes

    def _add_stage(
        self, stage: range, lowered: Sequence[Lowered], lifetimes: dict[Value, Lifetime], checked: dict[int, None]
    ) -> None:
        """The slots `checked` are the inputs, which the first stage checks before it launches anything."""
        inner = {value: each for value, each in lifetimes.items() if each.first in stage and each.last in stage}
        offsets, size = workspace_offsets(inner)
        workspace = self._made(self._bound_slot(self._placement.allocator, UINT8, (0,), (size,))) if inner else -1
        arguments = {slot: position for position, slot in enumerate(checked)}

        def position(slot: int) -> int:
            return arguments.setdefault(slot, len(arguments))

        @functools.cache
        def moves_of(value: Value) -> list[Move]:
            if value.op == "constant":
                return self._records.number(value.detail)
            if value.op == "argument":
                return self._records.passed_number(position(self._slot(value)))
            holder = _holder(value)
            slot = workspace if holder in inner else self._slot(holder)
            return self._records.array(position(slot), self._described(value, offsets.get(holder, 0)))

        launches = []
        for at in stage:
            records = [moves_of(x) if isinstance(x, Value) else self._records.number(x) for x in lowered[at].arguments]
            moves = [
                Move(number * ArgumentWord.SIZE + word, origin, value)
                for number, record in enumerate(records)
                for word, origin, value in record
            ]
            launches.append((at, len(records), moves))
        self._instructions.append(self._call(list(arguments), launches, is_checked=not stage.start))
        if stage.stop < len(lowered):  # The last stage's arrays go with the slots.
            dead = [self._slot(x) for x, each in lifetimes.items() if each.last in stage and x not in inner]
            self._instructions.append(functools.partial(_release, [*dead, *[workspace] * bool(inner)]))

    def _described(self, value: Value, start: int) -> Array:
        """A kernel's argument, whose holder's first element is `start` bytes into an argument of the launch list."""
        base = view_base(value)
        viewed, base = (_holder(value),) * 2 if value is base else (value, base)
        layout, width = self._concretizer.layout(viewed, base), value.dtype.bytes
        assert layout is not None
        shape = self._concretizer.symbols.extents(viewed.detail.shape) if viewed.op == "input" else viewed.extents
        return Array(start + layout.offset * width, value.dtype, width, shape, tuple(x * width for x in layout.strides))

    def _call(self, slots: Sequence[int], launches: Sequence[Any], is_checked: bool) -> _Call:
        inputs = {position: slot for position, slot in enumerate(slots) if slot < len(self._given)}
        written = [position for position, slot in inputs.items() if slot in self._written]
        checks = [each for position, slot in inputs.items() if is_checked for each in self._checks(position, slot)]
        apart = [
            position
            for position, slot in (inputs.items() if is_checked and written else ())
            if isinstance(self._given[slot], TensorMeta) and 0 not in self._given[slot].shape
        ]
        return _Call(self._new_slot(), slots, checks, apart, written, launches)

    def _checks(self, position: int, slot: int) -> list[Check]:
        node, given, is_written = self._graph.inputs[slot], self._given[slot], slot in self._written
        if node.op == "scalar":
            return list(self._records.scalar_checks(position, node.dtype, given))
        alignment = ALIGNMENT if self._placement.target.is_gpu else node.dtype.bytes if is_written else 1
        return list(self._records.array_checks(position, given, alignment, is_written))

    def _new_slot(self, constant: Any = None) -> int:
        self._constants.append(constant)
        return len(self._given) + len(self._constants) - 1

    def _bound_slot(self, function: Callable[..., Any], fixed: Hashable, *sizes: Any) -> int:
        """A slot that each binding fills with `function(fixed, *sizes)`."""
        key = (function, fixed, source_of(sizes))
        if key not in self._slots:
            self._slots[key] = self._new_slot()
            self._bound.append((self._slots[key], functools.partial(function, fixed), sizes))
        return self._slots[key]

    def _made(self, maker: int, source: int | None = None) -> int:
        """A slot that an instruction fills, by calling the slot `maker` on the slot `source`, if any."""
        slot = self._new_slot()
        fill = _make if source is None else functools.partial(_derive, source)
        self._instructions.append(functools.partial(fill, slot, maker))
        return slot

    def _slot(self, value: Value) -> int:
        if value not in self._slots:
            self._slots[value] = self._first_use(value)
        return self._slots[value]

    def _first_use(self, value: Value) -> int:
        match value.op, value.detail:
            case "input", detail:
                return int(detail.position)
            case "argument", ("seed", _):
                return self._made(self._new_slot(operator.itemgetter(0)), self._seed_and_offset)
            case "argument", ("offset", earlier):
                return self._made(self._bound_slot(functools.partial, _offset_after, earlier), self._seed_and_offset)
            case "argument", position:
                item = operator.methodcaller("item")
                return self._made(self._new_slot(item), position) if position in self._on_cpu else int(position)
        return self._made(self._bound_slot(self._placement.allocator, value.dtype, value.order, value.extents))

    def _result(self, result: Result) -> int:
        if isinstance(result, GivenInput):
            return result.position
        if isinstance(result, GeneratorState):
            make = functools.partial(_scaled_scalar, self._placement, result.factor)
            argument = self._slot(result.argument)
            return self._made(self._new_slot(make), argument)
        base, extents, layout = result
        if layout is None:
            return self._slot(base)
        return self._made(self._bound_slot(functools.partial, arrays.view, extents, *layout), self._slot(base))


def _is_array(argument: Any) -> bool:
    return isinstance(argument, Value) and argument.op not in ("argument", "constant")


def _holder(value: Any) -> Value:
    """The value in whose memory this one lies."""
    base = view_base(value)
    return base.home or base


def _offset_after(earlier: int, state: tuple[int, int]) -> int:
    return state[1] + earlier


def _scaled_scalar(placement: Placement, factor: int, value: int) -> Any:
    return placement.cpu_scalar(INT64.wrap(value * factor))


def _scheduler(group: SegmentedGroup, module: Module) -> str:
    return "transpose" if group.scheduler == "pointwise" and "transpose" in module.rules.values() else group.scheduler


def _native_call(launch_list: LaunchList, arguments: Sequence[int]) -> Instruction:
    pick = operator.itemgetter(*arguments)
    return lambda slots: launch_list.call(*pick(slots))


def _make(slot: int, maker: int, slots: list[Any]) -> None:
    slots[slot] = slots[maker]()


def _derive(source: int, slot: int, maker: int, slots: list[Any]) -> None:
    slots[slot] = slots[maker](slots[source])


def _release(dead: Sequence[int], slots: list[Any]) -> None:
    for slot in dead:
        slots[slot] = None
