"""Matmuls and batch normalization."""

from typing import NamedTuple

from tir.fusion.dtypes import dtype_label
from tir.fusion.errors import require
from tir.fusion.graph import OpNode
from tir.fusion.ops.elementwise import add, converted, div, mul, rsqrt, sub, wide
from tir.fusion.ops.operands import Operand, describe, flag, op, scalar, tensor, with_same_sizes
from tir.fusion.ops.reductions import moments, reduced
from tir.fusion.ops.shapes import arranged, placed, squeeze
from tir.ir import BFLOAT16, FLOAT16, INT32


class WithUpdates(NamedTuple):
    """The results of an op that also writes into inputs."""

    results: tuple[OpNode, ...]
    updates: dict[OpNode, OpNode]


def transposed(arg: OpNode) -> OpNode:
    return arranged(arg, [*range(arg.ndim - 2), arg.ndim - 1, arg.ndim - 2])


def matmul_accumulator(a: OpNode, b: OpNode) -> OpNode:
    """`a @ b` in the type that it is accumulated in."""
    rank = max(a.ndim, b.ndim, 2) + 1
    m, n, k = range(rank - 3, rank)
    left = placed(a, rank, [*range(m - a.ndim + 2, m), m, k][-a.ndim :])
    right = placed(b, rank, [*range(m - b.ndim + 2, m), k, n] if b.ndim > 1 else [k])
    result = reduced("add", mul(wide(with_same_sizes(left, right, (k, k))), wide(right)), [k])
    return squeeze(result, [m] * (a.ndim == 1) + [n] * (b.ndim == 1))


def require_same_dtype(*operands: OpNode) -> None:
    names = [dtype_label(each.dtype) for each in operands]
    require(len(set(names)) == 1, f"the operands must have the same dtype, but are {' and '.join(names)}", "cast them")
    require(not operands[0].dtype.is_bool, "the operands cannot be Bool")


@op
def matmul(arg1: OpNode, arg2: OpNode) -> OpNode:
    require(tensor(arg1).ndim and tensor(arg2).ndim, "each operand must have at least one axis")
    require_same_dtype(arg1, arg2)
    return converted(matmul_accumulator(arg1, arg2), arg1.dtype)


@op
def with_tf32(arg: OpNode) -> OpNode:
    """A Float `matmul`, whose operands a GPU may cut to TF32."""
    return OpNode("with_tf32", tensor(arg).dtype, arg.rank, (arg,))


@op
def grouped_mm(mat1: OpNode, mat2: OpNode, offsets: OpNode) -> OpNode:
    """`offsets` has the end of each group: of the rows of a 2D `mat1`, of the columns of a 2D `mat2`, or of K."""
    ranks = tensor(mat1, "mat1").ndim, tensor(mat2, "mat2").ndim
    require(ranks in ((2, 3), (3, 2), (2, 2)), "one operand must have two axes, and the other two or three")
    require_same_dtype(mat1, mat2)
    require(mat1.dtype in (FLOAT16, BFLOAT16), f"the operands must be Half or BFloat16, not {dtype_label(mat1.dtype)}")
    require(tensor(offsets, "the offsets").ndim == 1, f"the offsets must be a vector, not {describe(offsets)}")
    require(offsets.dtype == INT32, f"the offsets must be Int32, not {dtype_label(offsets.dtype)}")
    if ranks == (3, 2):
        return transposed(grouped_mm(transposed(mat2), transposed(mat1), offsets))
    ends = with_same_sizes(offsets, mat2, (0, 0)) if ranks == (2, 3) else offsets
    return OpNode("grouped_mm", mat1.dtype, 5 - ranks[1], (with_same_sizes(mat1, mat2, (-1, -2)), mat2, ends))


@op
def linear(input: OpNode, weight: OpNode, bias: OpNode | None = None) -> OpNode:
    require(tensor(input, "the input").ndim, "the input must have at least one axis")
    require(tensor(weight, "the weight").ndim in (1, 2), f"the weight must have 1 or 2 axes, not {weight.ndim}")
    require_same_dtype(input, weight)
    result = matmul_accumulator(input, transposed(weight) if weight.ndim == 2 else weight)
    if bias is not None:
        require(tensor(bias, "the bias").ndim <= result.ndim, f"the bias has too many axes: it is {describe(bias)}")
        require_same_dtype(input, bias)
        result = add(result, wide(bias))
    return converted(result, input.dtype)


@op
def batch_norm(
    arg: OpNode,
    weight: OpNode | None,
    bias: OpNode | None,
    running_mean: OpNode | None,
    running_var: OpNode | None,
    momentum: Operand,
    eps: Operand,
    training: bool,
    channels_last: bool = False,
) -> WithUpdates:
    """The result, the mean and invstd. In training, the running statistics are updated in place."""
    require(tensor(arg).ndim >= 2, f"the operand must have at least 2 axes, but is {describe(arg)}")
    require((running_mean is None) == (running_var is None), "give both running statistics, or neither")
    channel = arg.ndim - 1 if flag(channels_last, "channels_last") else 1
    others = [axis for axis in range(arg.ndim) if axis != channel]

    def per_channel(values: OpNode) -> OpNode:
        require(tensor(values, "each statistic, weight and bias").ndim == 1, f"{describe(values)} is not per channel")
        return placed(wide(with_same_sizes(values, arg, (0, channel))), arg.ndim, [channel])

    updates = {}
    if flag(training, "training") or running_mean is None or running_var is None:
        mean, m2, count = moments(arg, others)
        variance, factor = div(m2, count), scalar(momentum, "the momentum")
        for running, new in ((running_mean, mean), (running_var, div(m2, sub(count, 1)))):
            if running is not None:
                blend = add(mul(per_channel(running), sub(1.0, factor)), mul(new, factor))
                updates[_uncast(running)] = squeeze(blend, others)
    else:
        mean, variance = per_channel(running_mean), per_channel(running_var)
    scale = rsqrt(add(variance, scalar(eps, "eps")))
    result = mul(sub(arg, mean), scale)
    result = result if weight is None else mul(result, per_channel(weight))
    result = result if bias is None else add(result, per_channel(bias))
    return WithUpdates((result, squeeze(mean, others), squeeze(scale, others)), updates)


def _uncast(node: OpNode) -> OpNode:
    return _uncast(node.operands[0]) if node.op == "map" and node.detail == "cast" else node
