"""From a program to an artefact: lowering, the two back ends, and their compilers."""

from collections.abc import Mapping

from tir.analysis.arguments import written_arguments
from tir.analysis.calls import reachable
from tir.codegen.artefact import Artefact, EntryPoint, Recipe
from tir.codegen.common import Failures
from tir.codegen.cuda.functions import DeviceCode, generate_device
from tir.codegen.cuda.user_code import blamed
from tir.codegen.llvm.functions import generate_host
from tir.codegen.llvm.launch import KernelRecord
from tir.collection import fewer_collections
from tir.errors import Span, TirError
from tir.ir import Call, IRModule, PrimFunc, ptx, walk
from tir.ir.function import GLOBAL_SYMBOL, NEARLY_SERIAL, PACKED_PARAMS, RULE, RULES, STARTS_EARLY
from tir.ir.target import KINDS, gpu_of
from tir.recursion import reserves_stack
from tir.runtime import jit, nvrtc
from tir.runtime.abi import ResultKind
from tir.runtime.signature import Signature
from tir.transforms.pipeline import lower_module
from tir.transforms.verify_gpu_code import static_shared_bytes


@fewer_collections()
@reserves_stack
def generate(recipe: Recipe, cubins: Mapping[str, bytes]) -> Artefact:
    """`cubins` has CUDA texts that were compiled earlier for the same target and options, and so need no NVRTC."""
    target, gpu = recipe.target, gpu_of(recipe.target)
    is_simulated, scheduled = target.device == "simulator", list[IRModule]()
    lowered, failures = lower_module(recipe.program, target, scheduled.append), Failures()
    has_kernels = KINDS[target.kind].back_end == "cuda"
    device_code = generate_device(lowered, failures) if has_kernels else DeviceCode("", {}, set(), set())
    kernels = {
        name: KernelRecord(
            position,
            gpu,
            gpu.max_shared_bytes - static_shared_bytes(lowered[name]),
            name in device_code.has_checks,
            name in device_code.can_fail,
            bool(lowered[name].attrs.get(STARTS_EARLY)) and "dependent_launch" in gpu.features,
            any(call.op is ptx.SYNC_GRID for each in reachable(lowered, [name]) for call in walk(lowered[each], Call)),
        )
        for position, name in enumerate(device_code.symbols)
    }
    host_code = generate_host(lowered, kernels, failures, recipe.fast_math)
    cubin = b""
    if target.device == "cuda" and kernels:
        text = device_code.with_line_directives() if recipe.line_info else device_code.text
        options = nvrtc.options_for(recipe.fast_math, recipe.line_info)
        try:
            cubin = cubins.get(text) or nvrtc.compile_cubin(text, gpu.arch, options)
        except TirError as error:
            raise blamed(error, lowered, device_code.text) from None
    return Artefact(
        entries=[_entry_point(lowered[name], symbol, recipe) for name, symbol in host_code.symbols.items()],
        failures=failures.records,
        rules=_rules(lowered, device_code),
        host_source=host_code.text,
        # Host code that only launches kernels has nothing to gain from the optimiser.
        host_object=jit.compile_object(host_code.text, optimize=not target.is_gpu, is_quick=is_simulated),
        imports=host_code.imports,
        device_source=device_code.text,
        kernels=device_code.symbols,
        cubin=cubin,
        lowered=lowered if is_simulated else None,
        scheduled=scheduled[0] if is_simulated and scheduled and not recipe.has_own_passes else None,
        warnings=_warnings(lowered),
    )


def _entry_point(func: PrimFunc, symbol: str, recipe: Recipe) -> EntryPoint:
    result, written = ResultKind.of(func.return_type), written_arguments(func.body)
    signature = Signature(func.name, func.attrs[PACKED_PARAMS], result, written)
    is_automatic = RULES in func.attrs and func.name in recipe.program and RULES not in recipe.program[func.name].attrs
    return EntryPoint(signature, symbol, str(func.attrs[GLOBAL_SYMBOL]), is_automatic and not recipe.target.is_gpu)


def _warnings(lowered: IRModule) -> list[tuple[str, Span | None]]:
    """Each once, though a nest may have several variants."""
    found = [(func.attrs[NEARLY_SERIAL], func.span) for func in lowered.values() if NEARLY_SERIAL in func.attrs]
    return [each for position, each in enumerate(found) if each not in found[:position]]


def _rules(lowered: IRModule, code: DeviceCode) -> dict[str, str]:
    rules = {symbol: lowered[name].attrs[RULE] for name, symbol in code.symbols.items() if RULE in lowered[name].attrs}
    for name, func in lowered.items():
        rules |= {f"{name}_nest_{position}": rule for position, rule in enumerate(func.attrs.get(RULES, ()))}
    return rules
