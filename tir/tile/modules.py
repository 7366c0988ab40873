"""TileLang's other modules, which only give further names to what the package has, or which tir lacks."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from tir import ir
from tir.errors import TirError
from tir.ir import math_ops
from tir.tile import autotuner, emitter, host, kernels, language, profiler, tensors, testing
from tir.tile.language import dtypes, hints
from tir.tile.options import PassConfigKey

_PACKAGE = "tir.tile"


def _taken(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


_FP8 = _taken(dtypes, "determine_fp8_type determine_torch_fp8_type")
_TENSORS = _taken(tensors, "TensorSupplyType get_tensor_supply torch_assert_close") | _taken(dtypes, "map_torch_type")
_LAYOUTS = _taken(language, "Fragment Layout") | dict.fromkeys(
    [f"make_{kind}swizzled_layout" for kind in ("", "wgmma_", "volta_", "full_bank_", "half_bank_", "quarter_bank_")]
    + ["make_linear_layout", "make_fully_replicated_layout_fragment", "make_gemm_fragment_8x8"],
    hints.layout_hint,
)
_EMITTER = _taken(emitter, "TensorCoreIntrinEmitter")
_INTRINSICS = {**_EMITTER, "get_swizzle_layout": lambda row, column, *rest: (row, column)}
_MMA_LAYOUTS = {"make_mma_swizzle_layout": hints.layout_hint}
_CONSTRUCTORS = """
    And Broadcast Cast FloatImm IntImm Max Min Not Or PrimExpr Ramp Select Shuffle all any call_extern call_intrin
    call_pure_extern ceildiv const floordiv floormod if_then_else max max_value min min_value reinterpret truncdiv
    truncmod
"""
_NODES = {
    **_taken(language, " ".join([*math_ops.FUNCTIONS, *_CONSTRUCTORS.split()])),
    **_taken(ir, "Buffer PrimFunc Var"),
}

_MODULES: dict[str, dict[str, Any]] = {
    "autotuner.capture": _taken(autotuner, "get_autotune_inputs set_autotune_inputs"),
    "autotuner.param": _taken(autotuner, "AutotuneResult"),
    "autotuner.tuner": _taken(autotuner, "AutoTuner autotune"),
    "cache": {**_taken(host, "disable_cache enable_cache"), "clear_cache": hints.ignored},  # No entry can be stale.
    "carver.arch.driver": _taken(host, "get_max_dynamic_shared_size_bytes get_num_sms"),
    "contrib.nvcc": _taken(host, "get_target_compute_version parse_compute_version"),
    "cuda.intrinsics": _INTRINSICS | _MMA_LAYOUTS,
    "cuda.intrinsics.layout.mma_layout": _INTRINSICS | _MMA_LAYOUTS,
    "cuda.intrinsics.macro.mma_macro_generator": _EMITTER,
    "engine.param": _taken(tensors, "KernelParam"),
    "env": {},
    "intrinsics": _INTRINSICS | _MMA_LAYOUTS,
    "intrinsics.mma_macro_generator": _EMITTER,
    "jit": _taken(kernels, "JITKernel compile jit"),
    "jit.kernel": _taken(kernels, "JITKernel"),
    "language": _EMITTER | _MMA_LAYOUTS | {"get_swizzle_layout": _INTRINSICS["get_swizzle_layout"]},
    "language.fp8": _FP8,
    "language.utils": _taken(language, "index_to_coordinates"),
    "layout": _LAYOUTS,
    "layout.swizzle": _LAYOUTS,
    "math": _taken(host, "cdiv next_power_of_2"),
    "profiler.bench": _taken(profiler, "do_bench"),
    "tileop.base": _taken(language, "GemmWarpPolicy"),
    "transform": {"PassConfigKey": PassConfigKey, "simplify_prim_func": lambda function: function},
    "transform.pass_config": {"PassConfigKey": PassConfigKey},
    "tvm": {"DataType": dtypes.dtype, "testing": testing},
    "tvm.target": {"Target": ir.Target.of},
    "tvm.tir": _NODES,
    "tvm.tirx": _NODES,
    "tvm.tirx.op": _NODES,
    "utils": _FP8 | _TENSORS,
    "utils.tensor": _TENSORS,
}
# Any module or name can be imported from these, so that a program runs as long as it uses none that is missing.
_INCOMPLETE = (
    "backend", "carver", "contrib", "cuda", "engine", "intrinsics", "layout", "quantize", "rocm", "tileop", "tools",
    "tvm", "utils",
)  # fmt: skip


def _is_incomplete(path: str) -> bool:
    return path.partition(".")[0] in _INCOMPLETE


class _Absent(type):
    def __call__(cls, *args: Any, **keywords: Any) -> NoReturn:
        raise TirError(f"tir has no `{cls.__qualname__}`", hint="docs/coming-from-tilelang.md lists what is missing")

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls()


def _fallback(path: str) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if (path, name) == ("env", "TILELANG_CACHE_DIR"):
            return host.cache_folder()
        if name.startswith("_") or not _is_incomplete(path):
            raise AttributeError(f"module '{_PACKAGE}.{path}' has no attribute {name!r}")
        return _Absent(name, (), {"__qualname__": f"{path}.{name}"})

    return find


def _spec(name: str) -> ModuleSpec:
    return ModuleSpec(name, _Importer(), is_package=True)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = fullname.partition(f"{_PACKAGE}.")
        return _spec(fullname) if not package and _is_incomplete(rest) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _fallback(module.__name__.removeprefix(f"{_PACKAGE}."))


def _module(path: str) -> ModuleType:
    name = f"{_PACKAGE}.{path}".rstrip(".")
    if name not in sys.modules:
        _Importer().exec_module(module := importlib.util.module_from_spec(_spec(name)))
        parent, _, last = path.rpartition(".")
        vars(_module(parent)).setdefault(last, module)  # `jit` stays the function.
        sys.modules[name] = module
    return sys.modules[name]


def install() -> None:
    for path, names in _MODULES.items():
        vars(_module(path)).update(names)
    sys.modules[f"{_PACKAGE}.dtypes"] = dtypes
    sys.meta_path.append(_Importer())
