"""tir: a tensor-program compiler. Write a function in `tir.script`, then `tir.build` it and call it."""

import importlib
import time
from typing import TYPE_CHECKING

from tir import forks as _forks  # noqa: F401  From here on, a fork waits for other threads' imports of tir.

if TYPE_CHECKING:
    from tir import analysis, fusion, ir, kernels, script, tile, transforms
    from tir.analysis import verify_well_formed
    from tir.codegen.export import load
    from tir.errors import PerformanceWarning, ScheduleError, TirError
    from tir.interpreter import interpret
    from tir.ir import IRModule, PrimFunc, assert_structural_equal, structural_equal
    from tir.runtime.processor import get_num_threads, set_num_threads
    from tir.schedule import IndexMap, Schedule, TensorIntrin, Trace
    from tir.tools.benchmark import benchmark
    from tir.tools.build import build
    from tir.tools.check_passes import check_passes
    from tir.tools.jit.function import jit
    from tir.tools.tune import tune
    from tir.transforms.autoschedule import auto_schedule
    from tir.transforms.pipeline import lower

__version__ = "0.1.0"

_IMPORTED_AT = time.time()  # A source file that changes after this may differ from what the process runs.

__all__ = [
    "IRModule", "IndexMap", "PerformanceWarning", "PrimFunc", "Schedule", "ScheduleError", "TensorIntrin", "TirError",
    "Trace", "analysis", "assert_structural_equal", "auto_schedule", "benchmark", "build", "check_passes", "fusion",
    "get_num_threads", "interpret", "ir", "jit", "kernels", "load", "lower", "script", "set_num_threads",
    "structural_equal", "tile", "transforms", "tune", "verify_well_formed",
]  # fmt: skip

# Each part loads on first use, so a program waits only for those that it needs.
_HOMES = {
    "IRModule": "tir.ir",
    "IndexMap": "tir.schedule",
    "PerformanceWarning": "tir.errors",
    "PrimFunc": "tir.ir",
    "Schedule": "tir.schedule",
    "ScheduleError": "tir.errors",
    "TensorIntrin": "tir.schedule",
    "TirError": "tir.errors",
    "Trace": "tir.schedule",
    "assert_structural_equal": "tir.ir",
    "auto_schedule": "tir.transforms.autoschedule",
    "benchmark": "tir.tools.benchmark",
    "build": "tir.tools.build",
    "check_passes": "tir.tools.check_passes",
    "get_num_threads": "tir.runtime.processor",
    "interpret": "tir.interpreter",
    "jit": "tir.tools.jit.function",
    "load": "tir.codegen.export",
    "lower": "tir.transforms.pipeline",
    "set_num_threads": "tir.runtime.processor",
    "structural_equal": "tir.ir",
    "tune": "tir.tools.tune",
    "verify_well_formed": "tir.analysis",
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tir' has no attribute {name!r}")
        if name not in _HOMES:
            return importlib.import_module(f"tir.{name}")
        globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
