"""The dtypes of a fusion, and type promotion."""

import enum
import functools
from collections.abc import Iterable

from tir.fusion.errors import FusionError
from tir.ir import FLOAT32, FLOAT64, DType


class DataType(enum.Enum):
    """The values are the names that NumPy and torch use."""

    Double = "float64"
    Float = "float32"
    Half = "float16"
    BFloat16 = "bfloat16"
    Int = "int64"
    Int32 = "int32"
    Int16 = "int16"
    Int8 = "int8"
    UInt8 = "uint8"
    Bool = "bool"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    Null = "null"

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


class ComplexType(DType):
    """It is no float and no integer. Only the graph of a definition has one, until `complex_pairs.py` splits it."""

    part: DType

    def __new__(cls, part: DType) -> "ComplexType":
        self = str.__new__(cls, f"complex{2 * part.bits}")
        vars(self).update(vars(part), part=part, is_float=False, bits=2 * part.bits)
        return self


_COMPLEX = {str(each): each for each in map(ComplexType, (FLOAT32, FLOAT64))}


def type_name(dtype: object) -> str:
    """The name of a type of torch, NumPy or CuPy."""
    return str(dtype).removeprefix("torch.")


def torch_dtype_to_nvfuser_dtype(dtype: object) -> DataType:
    """The DataType for a type of torch, NumPy or Python."""
    builtin = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
    try:
        return DataType(builtin.get(dtype, dtype.__name__) if isinstance(dtype, type) else type_name(dtype))
    except ValueError:
        raise FusionError(f"a fusion does not support the dtype {dtype}", hint=_SUPPORTED) from None


_SUPPORTED = f"the dtypes are {', '.join(each.name for each in DataType if each is not DataType.Null)}"


def element_type(dtype: object) -> DType:
    if not isinstance(dtype, DataType):
        raise FusionError(f"expected a DataType, such as DataType.Float, but got {dtype!r}")
    if dtype is DataType.Null:
        raise FusionError(f"tir cannot compute with {dtype!r}", hint=_SUPPORTED)
    return _COMPLEX.get(dtype.value) or DType(dtype.value)


def is_given(dtype: object) -> bool:
    return dtype is not None and dtype is not DataType.Null


def dtype_label(dtype: DType) -> str:
    return DataType(dtype).name


def is_exact_cast(source: DType, target: DType) -> bool:
    if source.is_integer and target.is_integer:
        return target.holds(source)
    return source is target or source.is_bool or (source.is_float and target.is_float and source.bits < target.bits)


def _category(dtype: DType) -> int:
    return 3 if isinstance(dtype, ComplexType) else 2 if dtype.is_float else int(dtype.is_integer)


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or a complex type."""
    return _category(dtype) >= 2


def _wider(a: DType, b: DType) -> DType:
    if {_category(a), _category(b)} == {2, 3} and FLOAT64 in (a, b):
        return _COMPLEX["complex128"]
    if _category(a) == _category(b) and a.bits == b.bits and a is not b:
        return FLOAT32 if a.is_float else DType(f"int{2 * a.bits}")
    return max(a, b, key=lambda dtype: (_category(dtype), dtype.bits))


def common_type(operands: Iterable[tuple[int, DType]]) -> DType:
    """PyTorch's type promotion: an operand of a lower priority matters only if it is of a higher category."""
    by_priority: dict[int, DType] = {}
    for priority, dtype in operands:
        by_priority[priority] = _wider(by_priority.get(priority, dtype), dtype)
    ranked = [by_priority[priority] for priority in sorted(by_priority, reverse=True)]
    return functools.reduce(_raised, ranked)


def _raised(high: DType, low: DType) -> DType:
    if high.is_float and isinstance(low, ComplexType):  # The precision stays.
        return _COMPLEX[f"complex{2 * high.compute_type.bits}"]
    return low if _category(low) > _category(high) else high
