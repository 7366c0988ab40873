"""TileLang's names: `import tir.tile as tilelang`, and `import tir.tile.language as T`.

This is a thin layer over `tir.script`, `tir.jit`, `tir.tune` and `tir.benchmark`.
"""

from typing import TYPE_CHECKING, Any

from tir.tile import autotuner, language, modules, profiler, testing
from tir.tile.autotuner import autotune
from tir.tile.host import cdiv, disable_cache, enable_cache, next_power_of_2, set_log_level
from tir.tile.kernels import JITKernel, compile, jit, par_compile
from tir.tile.language import Fragment, Layout, dtypes
from tir.tile.language import dtype as DataType
from tir.tile.options import PassConfigKey
from tir.tile.profiler import Profiler
from tir.tile.tensors import TensorSupplyType

__all__ = [
    "DataType", "Fragment", "JITKernel", "Layout", "PassConfigKey", "Profiler", "TensorSupplyType", "autotune",
    "autotuner", "cdiv", "compile", "disable_cache", "dtypes", "enable_cache", "jit", "language",
    "next_power_of_2", "par_compile", "profiler", "set_log_level", "testing",
]  # fmt: skip

__version__ = "0.1.13"  # The release of TileLang whose names these are.

modules.install()

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...  # The modules that were just installed.
