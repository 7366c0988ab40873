"""TileLang's options of a build, in terms of tir's."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tir.errors import TirError, did_you_mean
from tir.ir import Target, tiles
from tir.script.language.statements import func_attr
from tir.transforms.targets import TargetLike

PassConfigs = Mapping[str, Any] | None
Flags = Sequence[str] | str | None


class PassConfigKey(enum.StrEnum):
    """The keys of `pass_configs`. The first four have an effect, and the others steer passes that tir does not have."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"

    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = "tl.disable_dynamic_tail_split"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DYNAMIC_ALIGNMENT = "tl.dynamic_alignment"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_SIMPLIFY = "tl.Simplify"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"


_ATTRIBUTES = {
    PassConfigKey.TL_DISABLE_TMA_LOWER: tiles.DISABLE_TMA,
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: tiles.DISABLE_WARP_SPECIALIZATION,
}
FAST_MATH = "tir.tile.fast_math"  # The attribute of a function whose body asks for it.
_TARGETS = {"auto": None, "c": "llvm", "cpu": "llvm"}


class BuildOptions(NamedTuple):
    fast_math: bool
    attrs: dict[str, bool]  # For the function.


def read_options(pass_configs: PassConfigs, compile_flags: Flags) -> BuildOptions:
    """Of nvcc's flags, only the one for fast math counts."""
    if not isinstance(pass_configs, Mapping | None):
        raise TirError(f"`pass_configs` must be a dict, not a {type(pass_configs).__name__}")
    configs, known = pass_configs or {}, [key.value for key in PassConfigKey]
    for key in configs:
        if re.sub(r"^tir\.", "tirx.", str(key)) not in known:  # TVM has renamed its prefix.
            raise TirError(f"`pass_configs` has the unknown key {key!r}", hint=did_you_mean(str(key), known))
    flags = f"{compile_flags} {configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS)}"
    is_asked = configs.get(PassConfigKey.TL_ENABLE_FAST_MATH) or "use_fast_math" in flags
    fast_math = bool(is_asked and not configs.get(PassConfigKey.TL_DISABLE_FAST_MATH))
    return BuildOptions(fast_math, {name: True for key, name in _ATTRIBUTES.items() if configs.get(key)})


def annotate_pass_configs(configs: PassConfigs, flags: Flags = None) -> None:
    """State options of `jit` in the body."""
    fast_math, attrs = read_options(configs, flags)
    func_attr(attrs | ({FAST_MATH: True} if fast_math else {}))


def annotate_compile_flags(flags: Flags) -> None:
    annotate_pass_configs(None, flags)


def read_target(target: TargetLike | None) -> TargetLike | None:
    """None stands for the device of the arrays."""
    target = _TARGETS.get(target, target) if isinstance(target, str) else target
    if target is not None:
        Target.of(target)
    return target
