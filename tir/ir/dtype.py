"""Scalar and vector types. To add one, give it a row in `SCALARS`, and its spelling in each back end."""

import functools
import math
import re
from typing import Any, NamedTuple

import numpy as np

from tir.errors import TirError, did_you_mean


class ScalarInfo(NamedTuple):
    """The record of a scalar type."""

    kind: str
    bits: int  # As it is stored, so 8 for bool.
    exponent_bits: int = 0
    mantissa_bits: int = 0  # Without the implicit one.
    computes_in: str | None = None  # The wider type that arithmetic on it is done in.
    needs_ml_dtypes: bool = False  # NumPy itself lacks it.
    # The relative differences that count as rounding: between two candidates of `tir.tune`, which may sum thousands
    # of terms in different orders, and across one pass under `tir.check_passes`.
    tune_tolerance: float = 0
    pass_tolerance: float = 0
    largest: float = 0  # Of a float that has no infinity. A greater value saturates to it.

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1


# Every type that the targets have. Those of four bits are only stored and cast.
SCALARS = {
    "bool": ScalarInfo("bool", 8),
    **{f"{kind}{bits}": ScalarInfo(kind, bits) for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"{kind}4": ScalarInfo(kind, 4, computes_in=f"{kind}8", needs_ml_dtypes=True) for kind in ("int", "uint")},
    "float4_e2m1fn": ScalarInfo("float", 4, 2, 1, "float32", needs_ml_dtypes=True, largest=6),
    "float8_e4m3fn": ScalarInfo(
        "float", 8, 4, 3, "float32", needs_ml_dtypes=True, tune_tolerance=0.125, pass_tolerance=0.25, largest=448
    ),
    "float8_e5m2": ScalarInfo(
        "float", 8, 5, 2, "float32", needs_ml_dtypes=True, tune_tolerance=0.25, pass_tolerance=0.5
    ),
    "float16": ScalarInfo("float", 16, 5, 10, "float32", tune_tolerance=4e-3, pass_tolerance=1e-2),
    "bfloat16": ScalarInfo(
        "bfloat", 16, 8, 7, "float32", needs_ml_dtypes=True, tune_tolerance=3e-2, pass_tolerance=1e-1
    ),
    "float32": ScalarInfo("float", 32, 8, 23, tune_tolerance=1e-4, pass_tolerance=1e-4),
    "float64": ScalarInfo("float", 64, 11, 52, tune_tolerance=1e-10, pass_tolerance=1e-12),
    "handle": ScalarInfo("handle", 64),
    "void": ScalarInfo("void", 0),
}
FLOAT_NAMES = tuple(name for name, scalar in SCALARS.items() if scalar.mantissa_bits)
# DLPack's code for each kind. An array may be complex, though no program can take it.
DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
# These have codes of their own. The last is torch's float4_e2m1fn_x2.
DLPACK_FORMATS = {"float8_e4m3fn": 10, "float8_e5m2": 12, "float4_e2m1fn": 17, "float4_e2m1fnx2": 17}

_COUNT = "([1-9][0-9]*)"
_FORMAT = r"e\dm\d_float8|float8_e\dm\d[a-z]*|float4_e2m1fn"
_NAME = re.compile(rf"(bool|handle|void|{_FORMAT}|(u?int|b?float){_COUNT})(?:x{_COUNT})?")
_ALIASES = {
    "": "void", "int": "int32", "uint": "uint32", "float": "float32", "uint1": "bool", "int1": "bool",
    # TVM's and TileLang's names for NVIDIA's formats.
    "e4m3_float8": "float8_e4m3fn", "float8_e4m3": "float8_e4m3fn", "e5m2_float8": "float8_e5m2",
}  # fmt: skip
_ALL = f"bool, int4 to int64, uint4 to uint64, {', '.join(FLOAT_NAMES)}, and vectors such as float32x4"
_known: dict[str, "DType"] = {}


class DType(str):
    """A type such as "float32" or "int8x4". It equals its name, and there is one object for each type."""

    scalar: ScalarInfo  # The record of one lane.
    bits: int  # Of one lane.
    lanes: int
    width: int  # The bits of all lanes.
    bytes: int  # Of all lanes, rounded up.
    element: "DType"
    is_bool: bool
    is_signed: bool
    is_unsigned: bool
    is_integer: bool
    is_float: bool
    is_half: bool  # A 16-bit float.
    is_float8: bool
    is_narrow_float: bool  # One of at most 16 bits, which computes in float32.
    is_packed: bool  # One of four bits. A byte of memory holds two, the first in its low half.
    is_handle: bool
    is_computable: bool  # False for types such as int24, which script can name but no target has.
    lowest: int  # Of an integer or bool.
    highest: int

    def __new__(cls, name: str) -> "DType":
        if not isinstance(name, str):
            raise TirError(f'expected the name of a type, such as "float32", but got {name!r}')
        return _known.get(name) or _known.setdefault(name, _parse(name))

    def with_lanes(self, lanes: int) -> "DType":
        return self.element if lanes == 1 else DType(f"{self.element}x{lanes}")

    @property
    def compute_type(self) -> "DType":
        """The type that arithmetic on this one is done in, which PyTorch calls its opmath type."""
        return DType(self.scalar.computes_in).with_lanes(self.lanes) if self.scalar.computes_in else self

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of one lane."""
        self._require_computable()
        if self.scalar.needs_ml_dtypes:
            import ml_dtypes  # Slow to import, and few programs need it.

            extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.element))
            return extension
        return np.dtype("uint64" if self.is_handle else str(self.element))

    @property
    def finite_range(self) -> tuple[float, float]:
        """The lowest and the highest value, leaving out the infinities."""
        if not self.is_float:
            return self.lowest, self.highest
        self._require_computable()
        largest = self.scalar.largest or math.ldexp(2 - 2.0**-self.scalar.mantissa_bits, self.scalar.bias)
        return -largest, largest

    def _require_computable(self) -> None:
        if not self.is_computable or self is VOID:
            raise TirError(f"no target can compute with the type {self}")

    def holds(self, other: "DType") -> bool:
        """Whether every value of the integer type `other` is a value of this one."""
        return self.lowest <= other.lowest and other.highest <= self.highest

    def wrap(self, value: int) -> int:
        """The value of this integer type that has the same low bits."""
        return (value - self.lowest) % (self.highest - self.lowest + 1) + self.lowest

    def nearest(self, value: float) -> float:
        """The value of this floating-point type that is nearest to `value`."""
        if self.scalar.needs_ml_dtypes:
            return _nearest(value, self.scalar)
        with np.errstate(all="ignore"):
            return float(self.numpy.type(value))

    def bit_pattern(self, value: float) -> int:
        """The bits of a value of this floating-point type."""
        if self is BFLOAT16:
            return FLOAT32.bit_pattern(self.nearest(value)) >> 16
        return int(np.array(self.nearest(value), self.numpy).view(f"u{self.bytes}"))

    def __reduce__(self) -> tuple[type["DType"], tuple[str]]:
        return DType, (str(self),)


def shortest_float32(value: float) -> float:
    """The number with the fewest digits that names this float32, even if it is read as a double first."""
    shortest = float(np.format_float_scientific(np.float32(value)))
    return shortest if float(np.float32(shortest)) == value else float(value)


def _nearest(value: float, scalar: ScalarInfo) -> float:
    """ml_dtypes gives the same, but takes as long to import as a GEMM takes to lower."""
    if math.isnan(value):
        return scalar.largest if scalar.bits == 4 else math.copysign(math.nan, value)
    overflow = math.inf if scalar.largest else 2.0 ** (scalar.bias + 1)
    size = min(abs(value), scalar.largest or overflow)
    ulp = 2.0 ** (max(math.frexp(size)[1] - 1, 1 - scalar.bias) - scalar.mantissa_bits)
    rounded = round(size / ulp) * ulp
    return math.copysign(rounded if rounded < overflow else math.inf, value)


def _parse(name: str) -> DType:
    scalar, separator, count = name.partition("x")
    match = _NAME.fullmatch(_ALIASES.get(scalar, scalar) + separator + count)
    if not match or int(match[3] or 8) > 128 or (match[4] and match[1] in ("handle", "void")):
        guess = did_you_mean(name, [each for each in SCALARS if not each.isalpha()])
        raise TirError(
            f"unknown type {name!r}", hint=f"{guess} The types are {_ALL}" if guess else f"the types are {_ALL}"
        )
    usual_name = match[1] if match[4] == "1" else match[0]
    if usual_name != name:
        return DType(usual_name)
    self = str.__new__(DType, name)
    self.scalar = SCALARS.get(match[1]) or ScalarInfo(match[2] or match[1], int(match[3] or 8))
    kind, self.bits = self.scalar.kind, self.scalar.bits
    self.lanes = int(match[4] or 1)
    self.width = self.bits * self.lanes
    self.bytes = (self.width + 7) // 8
    self.element = self if self.lanes == 1 else DType(match[1])
    self.is_bool = kind == "bool"
    self.is_signed = kind == "int"
    self.is_unsigned = kind == "uint"
    self.is_integer = self.is_signed or self.is_unsigned
    self.is_float = "float" in kind
    self.is_half = self.is_float and self.bits == 16
    self.is_float8 = self.is_float and self.bits == 8
    self.is_narrow_float = self.scalar.computes_in == "float32"
    self.is_handle = kind == "handle"
    self.is_computable = match[1] in SCALARS
    self.is_packed = self.is_computable and self.bits == 4
    self.lowest = -(1 << self.bits - 1) if self.is_signed else 0
    self.highest = 1 if self.is_bool else self.lowest + (1 << self.bits) - 1
    return self


BOOL = DType("bool")
UINT8 = DType("uint8")
INT32 = DType("int32")
UINT32 = DType("uint32")
INT64 = DType("int64")
UINT64 = DType("uint64")
FLOAT16 = DType("float16")
BFLOAT16 = DType("bfloat16")
FLOAT32 = DType("float32")
FLOAT64 = DType("float64")
HANDLE = DType("handle")
VOID = DType("void")
