"""The fusion front end, which runs programs written for nvFuser.

definition.py records calls of the ops (ops/) as a graph of nodes. For inputs that no plan fits, concretization.py
gives the nodes their shapes and simplifies them into values, outputs.py finds the outputs that alias other tensors,
and segmenter.py splits the rest into segments of one kernel each. lowering.py writes a segment as a PrimFunc,
kernel_calls.py and flash.py take one from the library instead, and kernels.py compiles it. plan.py lists the
allocations and the launch lists of a run, for all the sizes that pass its guards (symints.py), with the memory that
memory.py plans. executor.py caches and runs plans.
Before all that, complex_pairs.py turns complex values into pairs of reals.
"""

from tir.fusion.definition import FusionDefinition
from tir.fusion.dtypes import DataType, torch_dtype_to_nvfuser_dtype
from tir.fusion.handles import Scalar, Tensor, Vector
from tir.fusion.strides import compute_contiguity, compute_tensor_descriptor

__all__ = [
    "DataType", "FusionDefinition", "Scalar", "Tensor", "Vector", "compute_contiguity", "compute_tensor_descriptor",
    "torch_dtype_to_nvfuser_dtype",
]  # fmt: skip
