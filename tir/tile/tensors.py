"""Inventing torch tensors for a kernel's parameters, and comparing its results."""

import enum
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tir.errors import TirError
from tir.ir import Expr
from tir.runtime.arrays import ambient_place, torch_device
from tir.tile.language.dtypes import dtype


class TensorSupplyType(enum.Enum):
    """How inputs are drawn. `Auto` and `Uniform` take floats from [-1, 1], and any kind takes small integers."""

    Integer = enum.auto()
    Uniform = enum.auto()
    Normal = enum.auto()
    Randn = enum.auto()
    Zero = enum.auto()
    One = enum.auto()
    Auto = enum.auto()


@dataclass
class KernelParam:
    name: str
    dtype: dtype
    shape: list[Any] | None  # None for a scalar.

    def is_scalar(self) -> bool:
        return self.shape is None

    def torch_dtype(self) -> Any:
        return self.dtype.as_torch()


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer, device: int | None = None
) -> Callable[[KernelParam], Any]:
    """A function that makes a tensor for a parameter, on the current GPU if there is one."""
    if not isinstance(supply_type, TensorSupplyType):
        raise TirError(f"expected a TensorSupplyType, but got {supply_type!r}")

    def supply(param: KernelParam) -> Any:
        torch = importlib.import_module("torch")
        if param.shape is None or any(isinstance(size, Expr) for size in param.shape):
            kind = "a scalar" if param.shape is None else f"an array of the dynamic shape {param.shape}"
            raise TirError(f"cannot invent `{param.name}`, which is {kind}", hint="pass the inputs yourself")
        element, where = param.dtype.dtype, torch_device(ambient_place(False)[1] if device is None else device)
        if element.is_packed:  # Any bits are two values.
            shape, is_zero = [*param.shape[:-1], int(param.shape[-1]) // 2], supply_type is TensorSupplyType.Zero
            octets = torch.randint(1 if is_zero else 256, shape, dtype=torch.uint8, device=where)
            return octets.view(param.torch_dtype())
        if supply_type in (TensorSupplyType.Zero, TensorSupplyType.One):
            values = torch.full(param.shape, int(supply_type is TensorSupplyType.One), device=where)
        elif supply_type is TensorSupplyType.Integer or not element.is_float:
            low = -2 if element.is_signed or element.is_float else 0
            values = torch.randint(low, 2 if element.is_bool else 3, param.shape, dtype=torch.int8, device=where)
        elif supply_type in (TensorSupplyType.Normal, TensorSupplyType.Randn):
            values = torch.randn(param.shape, device=where)
        else:
            values = torch.empty(param.shape, device=where).uniform_(-1, 1)
        return values.to(param.torch_dtype())

    return supply


def torch_assert_close(
    tensor_a: Any, tensor_b: Any, rtol: float = 1e-2, atol: float = 1e-3, max_mismatched_ratio: float = 0.001,
    verbose: bool = False, equal_nan: bool = True, base_name: str = "LHS", ref_name: str = "RHS", **checks: bool,
) -> None:  # fmt: skip
    """Raise AssertionError if more than a share of the elements differ. Types, strides and devices may differ."""
    torch = importlib.import_module("torch")
    if tensor_a.squeeze().shape != tensor_b.squeeze().shape:
        raise AssertionError(f"{base_name} has the shape {tuple(tensor_a.shape)}, {ref_name} {tuple(tensor_b.shape)}")
    is_wide = any(each.element_size() > 4 or not each.is_floating_point() for each in (tensor_a, tensor_b))
    wide = torch.float64 if is_wide else torch.float32
    a, b = (each.detach().to(tensor_a.device, wide).reshape(tensor_a.shape) for each in (tensor_a, tensor_b))
    is_wrong = ~torch.isclose(a, b, rtol, atol, equal_nan)
    count, allowed = int(is_wrong.sum()), int(a.numel() * max_mismatched_ratio)
    if count > allowed:
        first = tuple(map(int, torch.unravel_index(is_wrong.flatten().byte().argmax(), a.shape)))
        raise AssertionError(
            f"{count:,} of {a.numel():,} elements differ, and {allowed:,} may (rtol={rtol}, atol={atol}). "
            f"At {list(first)}, {base_name} has {a[first].item()} and {ref_name} {b[first].item()}"
        )
