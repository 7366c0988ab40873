"""Launching a kernel from LLVM IR, through the device table."""

import functools
from typing import Any, NamedTuple

from tir.codegen.llvm.device import call_device, check_driver, device_word
from tir.codegen.llvm.emitter import Emitter
from tir.codegen.llvm.expressions import ExpressionWriter
from tir.codegen.llvm.memory import Allocator
from tir.ir import Expr, LaunchKernel, Var, ptx
from tir.ir.target import Gpu
from tir.runtime.abi import (
    COOPERATIVE_LAUNCH_ATTRIBUTE, DEPENDENT_LAUNCH_ATTRIBUTE, MAILBOX_DETAILS, CallWord, ConfigWord, DeviceWord,
)  # fmt: skip
from tir.runtime.native import I32, I64, POINTER, word
from tir.runtime.signature import FailureKind


class KernelRecord(NamedTuple):
    position: int  # Among the kernels of the device table.
    gpu: Gpu
    free_shared_bytes: int  # What is left for the dynamic allocation.
    has_checks: bool  # It takes the mailbox after its own arguments.
    can_fail: bool  # It has assertions, and takes a last argument where it leaves the status.
    is_dependent_launch: bool  # Programmatic dependent launch: it waits for the kernel before it by itself.
    is_cooperative: bool  # All its blocks must be resident at once.


def report_earlier_failure(e: Emitter) -> None:
    """Leave with the failure that a kernel of an earlier call has put in the mailbox, and take it out."""
    b, mailbox = e.b, device_word(e, DeviceWord.MAILBOX)
    number = b.read(mailbox, 0)

    def take() -> list[Any]:
        details = b.gep(mailbox, [b.mul(number, word(MAILBOX_DETAILS))], source_etype=I64)
        b.write(mailbox, 0, word(0))
        return [b.read(details, at) for at in range(MAILBOX_DETAILS)]

    e.leave_unless(b.equal(number, 0), b.trunc(number, I32), take)


def launch(
    e: Emitter, expressions: ExpressionWriter, allocator: Allocator, stmt: LaunchKernel, kernel: KernelRecord
) -> None:
    b, gpu = e.b, kernel.gpu
    sizes = [expressions.word(size) for size in stmt.grid + stmt.block]
    with b.if_then(functools.reduce(b.and_, [b.less(word(0), size) for size in sizes]), likely=True):
        fits = [b.less(size, limit + 1) for size, limit in zip(sizes, gpu.max_grid + gpu.max_block, strict=True)]
        fits.append(b.less(functools.reduce(b.mul, sizes[3:]), gpu.max_threads + 1))
        text = "cannot launch a grid of ({}, {}, {}) with blocks of ({}, {}, {}) threads: " + gpu.launch_limits
        e.leave_unless(functools.reduce(b.and_, fits), e.failure(FailureKind.DETAILED, text), lambda: sizes)
        shared = expressions.word(stmt.shared_bytes)
        text = f"this kernel needs {{}} bytes of dynamic shared memory, and a block can have {kernel.free_shared_bytes}"
        e.leave_unless(
            b.icmp_unsigned("<=", shared, word(kernel.free_shared_bytes)),
            e.failure(FailureKind.DETAILED, text),
            lambda: [shared],
        )
        args = [_argument(e, expressions, arg) for arg in stmt.args]
        args += [b.variable(device_word(e, DeviceWord.MAILBOX))] if kernel.has_checks else []
        if not kernel.can_fail:
            _start(e, kernel, [*sizes, shared], args)
            return
        status, release = allocator.on_device("status", word(4))
        check_driver(
            e, call_device(e, DeviceWord.MEMSET, status, I32(0), word(1)), "cannot prepare for the kernel's assertions"
        )
        _start(e, kernel, [*sizes, shared], [*args, b.variable(status)])
        found, text = b.slot(I32), "cannot wait for the result of the kernel's assertions"
        check_driver(e, call_device(e, DeviceWord.COPY_TO_HOST, found, status, word(4)), text)
        check_driver(e, call_device(e, DeviceWord.SYNCHRONIZE), text)
        release()
        e.leave_unless(b.equal(outcome := b.load(found, typ=I32), 0), outcome)


def _argument(e: Emitter, expressions: ExpressionWriter, arg: Expr) -> Any:
    """The address of the value that the kernel gets. In host code, a tensor map already is its address."""
    value = expressions.stored(arg)
    return value if isinstance(arg, Var) and arg.scope == ptx.TENSOR_MAP_SCOPE else e.b.variable(value)


def _start(e: Emitter, kernel: KernelRecord, sizes: list[Any], args: list[Any]) -> None:
    b = e.b
    pointers = b.slot(POINTER, max(len(args), 1))
    for position, arg in enumerate(args):
        b.write(pointers, position, arg)
    handle, stream = device_word(e, DeviceWord.KERNELS + kernel.position), b.read(e.call, CallWord.STREAM)
    narrow = [b.trunc(size, I32) for size in sizes]
    if kernel.is_dependent_launch or kernel.is_cooperative:
        attribute = COOPERATIVE_LAUNCH_ATTRIBUTE if kernel.is_cooperative else DEPENDENT_LAUNCH_ATTRIBUTE
        function, first = DeviceWord.LAUNCH_EX, [_launch_config(e, narrow, stream, attribute), handle]
    else:
        function, first = DeviceWord.LAUNCH, [handle, *narrow, stream]
    outcome = b.call_pointer(device_word(e, function), I32, *first, pointers, POINTER(None))
    needs = ", with all its blocks resident for T.sync_grid" * kernel.is_cooperative
    check_driver(e, outcome, f"the kernel could not be launched{needs}")


def _launch_config(e: Emitter, sizes: list[Any], stream: Any, words: tuple[int, ...]) -> Any:
    b = e.b
    config, attribute = b.slot(I64, int(ConfigWord.SIZE)), b.slot(I64, len(words))
    for position, value in enumerate(words):
        b.write(attribute, position, word(value))
    for position, size in enumerate(sizes):
        b.store(size, b.gep(config, [word(position)], source_etype=I32))
    b.write(config, ConfigWord.STREAM, stream)
    b.write(config, ConfigWord.ATTRIBUTES, attribute)
    b.write(config, ConfigWord.ATTRIBUTE_COUNT, word(1))
    return config
