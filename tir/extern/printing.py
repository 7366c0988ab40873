"""`T.print` of values and of elements, and the call of printf that each line comes to on every target."""

from collections.abc import Sequence

from tir.ir import BLOCK_AXES, FLOAT32, GRID_AXES, INT32, VOID, BufferLoad, Call, Expr, StringImm, Var, intrinsics, ops

# Whoever runs a kernel's line gives these their values.
THREAD_POSITION = {axis: Var(str(axis), INT32) for axis in GRID_AXES + BLOCK_AXES}


def print_line(*parts: Expr | str) -> Call:
    """The parts follow each other with nothing between them."""
    operands: list[Expr | str] = []
    for part in (each.value if isinstance(each, StringImm) else each for each in parts):
        if isinstance(part, str) and operands and isinstance(last := operands[-1], str):
            operands[-1] = last + part
        else:
            operands.append(part if isinstance(part, str) else _widened(part))
    return ops.call(intrinsics.PRINT, *(each for each in operands if not isinstance(each, str) or each))


def print_element(label: Sequence[Expr | str], element: BufferLoad) -> Call:
    """The label, and then `A[1, 2] = 3`."""
    indices = [part for index in element.indices for part in (", ", index)][1:] or ["()"]
    return print_line(*label, f"{element.buffer.name}[", *indices, "] = ", element)


def _widened(value: Expr) -> Expr:
    dtype = value.dtype
    is_narrow = (dtype.is_float or dtype.is_integer) and dtype.bits < 32
    return ops.cast((FLOAT32 if dtype.is_float else INT32).with_lanes(dtype.lanes), value) if is_narrow else value


def _conversion(part: Expr) -> str:
    if isinstance(part, StringImm):
        return part.value.replace("%", "%%").replace("\0", "")
    dtype = part.dtype
    if dtype.is_float:
        lane = "%.7g" if dtype.bits == 32 else "%.16g"
    else:
        lane = f"%{'ll' * (dtype.bits == 64)}{'u' if dtype.is_unsigned else 'd'}"
    return lane if dtype.lanes == 1 else f"[{', '.join([lane] * dtype.lanes)}]"


def as_printf(call: Call, on_device: bool) -> Expr:
    template = "block (%d, %d, %d) thread (%d, %d, %d): " * on_device + "".join(map(_conversion, call.args)) + "\n"

    def printf(*values: Expr) -> Expr:
        lanes = [ops.extract(value, lane) for value in values for lane in range(value.dtype.lanes)]
        position = THREAD_POSITION.values() if on_device else ()
        return ops.call(intrinsics.CALL_EXTERN, "printf", template, *position, *lanes, dtype=VOID).at(call)

    numbers = [part for part in call.args if not isinstance(part, StringImm)]
    return ops.each_once(numbers, printf) if any(each.dtype.lanes > 1 for each in numbers) else printf(*numbers)
