"""The native code that replays a launch list as a CUDA graph, which costs the host one launch in place of many.

The graph is a chain with a node for each kernel. The functions' own host code makes it: that is entered with a device
table of the hooks below, and with the `ReplayWord` record in place of its stream. A later call enters only the
functions whose arguments have changed, such as those that read a new token, and the hooks then update their nodes.

What a graph cannot follow is a miss: other kernels, more scratch memory, another stream, or a wait for the GPU. A miss
drops the graph before anything has run, and the call launches its kernels one by one. Misses that come close together
each double the number of calls until the next graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tir.runtime.abi import (
    CAPTURE_RELAXED, DEPENDENT_LAUNCH_ATTRIBUTE, NOT_REPLAYED, REPLAY_HOOKS, REPLAY_SYMBOL, CallWord, ConfigWord,
    DeviceWord, LaunchWord, ReplayWord,
)  # fmt: skip
from tir.runtime.launcher import each_launch
from tir.runtime.native import I1, I32, I64, POINTER, WordBuilder, define, word

_MIN_PENALTY = 8
_SCRATCH_ALIGNMENT = 256
_SIZES = 7  # Of a launch: the grid, the block and the shared bytes.
_PROGRAMMATIC_EDGE = 1 | 1 << 16  # A CUgraphEdgeData, from the programmatic port and of the programmatic type.


def source() -> str:
    module = ir.Module("tir_replayer")
    _define_hooks(module)
    with define(module, "enter_changed", I32, *[POINTER] * 5) as (b, *operands):
        _enter_changed(b, *operands)
    with define(module, "replay", I32, *[POINTER] * 5) as (b, *operands):
        _replay(b, *operands)
    with define(module, REPLAY_SYMBOL, I32, *[POINTER] * 5) as (b, state, call, *operands):
        # The caller's own capture gets plain launches. So does a thread that finds another one here.
        stream, capture = b.read(call, CallWord.STREAM), b.variable(I32(0))
        code = b.call_named("cuStreamIsCapturing", I32, stream, capture)
        _return_unless(b, b.equal(b.or_(code, b.load(capture, typ=I32)), 0), NOT_REPLAYED)
        _return_unless(b, b.replace(b.at(state, ReplayWord.IS_BUSY), word(0), word(1)), NOT_REPLAYED)
        status = b.variable(I32(NOT_REPLAYED))
        with b.if_then(b.less(_add(b, state, ReplayWord.WAIT, word(-1)), 1)), _beside_other_captures(b):
            b.store(b.call_named("replay", I32, state, call, *operands), status)
            _settle(b, state, call, stream, status)
        b.atomic_update("xchg", b.at(state, ReplayWord.IS_BUSY), word(0))
        b.ret(b.load(status, typ=I32))
    return str(module)


def _return_unless(b: WordBuilder, condition: Any, status: int) -> None:
    with b.if_then(b.not_(condition), likely=False):
        b.ret(I32(status))


def _add(b: WordBuilder, record: Any, position: int, amount: Any) -> Any:
    """Gives the old value."""
    b.write(record, position, b.add(old := b.read(record, position), amount))
    return old


@contextmanager
def _beside_other_captures(b: WordBuilder) -> Iterator[None]:
    b.call_named("cuThreadExchangeStreamCaptureMode", I32, mode := b.variable(I32(CAPTURE_RELAXED)))
    yield
    b.call_named("cuThreadExchangeStreamCaptureMode", I32, mode)


def _settle(b: WordBuilder, state: Any, call: Any, stream: Any, status: Any) -> None:
    """After any failure the nodes may be half updated, so the graph goes."""
    penalty = b.read(state, ReplayWord.PENALTY)
    b.write(call, CallWord.STREAM, stream)
    with b.if_else(b.equal(b.load(status, typ=I32), 0), likely=True) as (replayed, failed):
        with replayed:
            _add(b, state, ReplayWord.REPLAYS, word(1))
            b.write(state, ReplayWord.PENALTY, b.sub(penalty, b.zext(b.less(word(0), penalty), I64)))
        with failed:
            for position, name in (ReplayWord.EXECUTABLE, "cuGraphExecDestroy"), (ReplayWord.GRAPH, "cuGraphDestroy"):
                with b.if_then(b.not_null(handle := b.read(state, position, POINTER))):
                    b.call_named(name, I32, handle)
                b.write(state, position, word(0))
            for position in ReplayWord.PENALTY, ReplayWord.WAIT:
                b.write(state, position, b.add(b.add(penalty, penalty), word(_MIN_PENALTY)))


def _replay(b: WordBuilder, state: Any, call: Any, *operands: Any) -> None:
    stream, table = b.read(call, CallWord.STREAM), b.read(call, CallWord.DEVICE, POINTER)

    def call_driver(name: str, *args: Any) -> None:
        _return_unless(b, b.equal(b.call_named(name, I32, *args), 0), NOT_REPLAYED)

    with b.if_then(b.equal(b.read(state, ReplayWord.EXECUTABLE), 0), likely=False):
        b.write(state, ReplayWord.STREAM, stream)
        # Only this pass tells how much scratch memory is needed. The next one gives the nodes its real address.
        b.write(state, ReplayWord.SCRATCH, word(_SCRATCH_ALIGNMENT))
        b.write(state, ReplayWord.SCRATCH_BYTES, word(0))
        call_driver("cuGraphCreate", b.at(state, ReplayWord.GRAPH), I32(0))
        with b.if_then(b.not_(b.equal(status := b.call_named("enter_changed", I32, state, call, *operands), 0))):
            b.ret(status)
        executable, graph = b.at(state, ReplayWord.EXECUTABLE), b.read(state, ReplayWord.GRAPH)
        call_driver("cuGraphInstantiateWithFlags", executable, graph, word(0))
    # The launches of one graph run in order, which would tie two streams together.
    _return_unless(b, b.equal(stream, b.read(state, ReplayWord.STREAM)), NOT_REPLAYED)
    size, pool = b.read(state, ReplayWord.SCRATCH_BYTES), b.read(table, DeviceWord.POOL)
    with b.if_then(has_scratch := b.less(word(0), size)):
        call_driver("cuMemAllocFromPoolAsync", b.at(state, ReplayWord.SCRATCH), size, pool, stream)
    outcome = b.variable(b.call_named("enter_changed", I32, state, call, *operands))
    with b.if_then(b.equal(b.load(outcome, typ=I32), 0), likely=True):
        code = b.call_named("cuGraphLaunch", I32, b.read(state, ReplayWord.EXECUTABLE), stream)
        b.store(b.select(b.equal(code, 0), I32(0), I32(NOT_REPLAYED)), outcome)
    with b.if_then(has_scratch):
        b.call_named("cuMemFreeAsync", I32, b.read(state, ReplayWord.SCRATCH), stream)
    b.ret(b.load(outcome, typ=I32))


def _enter_changed(b: WordBuilder, state: Any, call: Any, arguments: Any, values: Any, program: Any) -> None:
    """Without an executable graph, it enters every function."""
    is_new, scratch = b.equal(b.read(state, ReplayWord.EXECUTABLE), 0), b.read(state, ReplayWord.SCRATCH)
    b.write(call, CallWord.STREAM, state)
    b.write(state, ReplayWord.NODE, word(0))
    b.write(state, ReplayWord.HAS_MISSED, word(0))
    is_changed = b.variable(is_new)

    def compare(last: Any, value: Any) -> None:
        b.store(b.or_(b.load(is_changed, typ=I1), b.not_(b.equal(b.load(last, typ=I64), value))), is_changed)
        b.store(value, last)

    with each_launch(b, program, arguments, values, compare) as (launch, enter):
        table, end = b.read(launch, LaunchWord.HOOKS, POINTER), b.at(launch, LaunchWord.END_NODE)
        with b.if_then(b.not_(b.equal(b.read(launch, LaunchWord.SCRATCH), 0))):
            compare(b.at(launch, LaunchWord.SCRATCH), scratch)
        # The host code is what reports a check that failed in an earlier call.
        with b.if_then(b.not_null(mailbox := b.read(table, DeviceWord.MAILBOX, POINTER))):
            compare(b.variable(word(0)), b.read(mailbox, 0))
        with b.if_then(b.load(is_changed, typ=I1)):
            b.write(call, CallWord.DEVICE, table)
            b.write(state, ReplayWord.SCRATCH_USED, word(0))
            status = enter(call)
            _return_unless(b, b.equal(b.read(state, ReplayWord.HAS_MISSED), 0), NOT_REPLAYED)
            with b.if_then(b.not_(b.equal(status, 0)), likely=False):
                b.ret(status)
            node, has_no_scratch = b.read(state, ReplayWord.NODE), b.equal(b.read(state, ReplayWord.SCRATCH_USED), 0)
            _return_unless(b, b.or_(is_new, b.equal(node, b.load(end, typ=I64))), NOT_REPLAYED)
            b.store(node, end)
            b.write(launch, LaunchWord.SCRATCH, b.select(has_no_scratch, word(0), scratch))
        b.write(state, ReplayWord.NODE, b.load(end, typ=I64))
        b.store(is_new, is_changed)
    b.ret(I32(0))


def _define_hooks(module: ir.Module) -> None:
    with define(module, REPLAY_HOOKS[DeviceWord.LAUNCH], I32, POINTER, *[I32] * _SIZES, *[POINTER] * 3) as given:
        b, kernel, *sizes, state, arguments, _ = given
        _add_or_update_node(b, state, kernel, sizes, arguments, edge=0)
    with define(module, REPLAY_HOOKS[DeviceWord.LAUNCH_EX], I32, *[POINTER] * 4) as (b, config, kernel, arguments, _):
        state, attribute = (b.read(config, each, POINTER) for each in (ConfigWord.STREAM, ConfigWord.ATTRIBUTES))
        _miss_unless(b, state, b.equal(b.read(attribute, 0), DEPENDENT_LAUNCH_ATTRIBUTE[0]))
        sizes = [b.field(config, 4 * at, I32) for at in range(_SIZES)]
        _add_or_update_node(b, state, kernel, sizes, arguments, _PROGRAMMATIC_EDGE)
    with define(module, REPLAY_HOOKS[DeviceWord.ALLOCATE], I32, POINTER, I64, I64, POINTER) as (b, out, size, _, state):
        # One function runs after another, so each has all of the scratch memory.
        size = b.and_(b.add(size, word(_SCRATCH_ALIGNMENT - 1)), word(-_SCRATCH_ALIGNMENT))
        start = _add(b, state, ReplayWord.SCRATCH_USED, size)
        with b.if_then(b.less(b.read(state, ReplayWord.SCRATCH_BYTES), end := b.add(start, size))):
            _miss_unless(b, state, b.equal(b.read(state, ReplayWord.EXECUTABLE), 0))
            b.write(state, ReplayWord.SCRATCH_BYTES, end)
        b.store(b.add(b.read(state, ReplayWord.SCRATCH), start), out)
        b.ret(I32(0))
    with define(module, REPLAY_HOOKS[DeviceWord.FREE], I32, I64, POINTER) as (b, *_):
        b.ret(I32(0))
    # Host code that is to wait for a kernel's assertions first clears their status.
    with define(module, REPLAY_HOOKS[DeviceWord.MEMSET], I32, I64, I32, I64, POINTER) as (b, *_, state):
        _miss_unless(b, state, I1(0))
        b.unreachable()


def _miss_unless(b: WordBuilder, state: Any, condition: Any) -> None:
    """The hook fails, as the driver could, and so the host code leaves."""
    with b.if_then(b.not_(condition), likely=False):
        b.write(state, ReplayWord.HAS_MISSED, word(1))
        b.ret(I32(1))


def _add_or_update_node(b: WordBuilder, state: Any, kernel: Any, sizes: list[Any], arguments: Any, edge: int) -> None:
    def call_driver(name: str, *args: Any) -> None:
        _miss_unless(b, state, b.equal(b.call_named(name, I32, *args), 0))

    # A CUDA_KERNEL_NODE_PARAMS, whose last three members are not needed.
    members = [kernel, *sizes, arguments, *[POINTER(None)] * 3]
    structure = ir.Constant(ir.LiteralStructType([each.type for each in members]), ir.Undefined)
    for position, each in enumerate(members):
        structure = b.insert_value(structure, each, position)
    params, number = b.variable(structure), _add(b, state, ReplayWord.NODE, word(1))
    _miss_unless(b, state, b.less(number, b.read(state, ReplayWord.MAX_NODES)))
    node = b.at(state, b.add(word(ReplayWord.NODES), b.add(number, number)))
    with b.if_then(b.not_null(executable := b.read(state, ReplayWord.EXECUTABLE, POINTER)), likely=True):
        _miss_unless(b, state, b.equal(b.read(node, 1), b.ptrtoint(kernel, I64)))
        call_driver("cuGraphExecKernelNodeSetParams_v2", executable, b.read(node, 0), params)
        b.ret(I32(0))
    graph = b.read(state, ReplayWord.GRAPH)
    call_driver("cuGraphAddKernelNode_v2", node, graph, POINTER(None), word(0), params)
    b.write(node, 1, kernel)
    with b.if_then(b.less(word(0), number)):
        call_driver("cuGraphAddDependencies_v2", graph, b.at(node, -2), node, b.variable(word(edge)), word(1))
    b.ret(I32(0))
