"""From a program to a module that can be called: find or make its artefact, and link that into the process."""

import contextlib
import contextvars
import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tir.codegen.artefact import Artefact, EntryPoint, FlatModule, Recipe, pack, spans_in, unpack
from tir.codegen.module import Module
from tir.errors import PerformanceWarning, TirError, entry_point
from tir.ir import IRModule, PrimFunc, Target
from tir.ir.serialization import Positions, UnstorableError
from tir.ir.function import IS_SCHEDULED, as_module
from tir.runtime import jit, nvrtc
from tir.runtime.cache import key_of, open_cache
from tir.runtime.cuda import CudaDevice
from tir.runtime.device import Device
from tir.transforms.base import PassContext
from tir.transforms.targets import TargetLike, resolve_target

if TYPE_CHECKING:
    from tir.runtime.entry import HostFunction


@entry_point
def build(
    program: PrimFunc | IRModule,
    target: TargetLike | None = None,
    *,
    fast_math: bool = False,
    line_info: bool | None = None,
) -> Module:
    """`tir.build`, but for its tuning."""
    module = as_module(program)
    recipe = Recipe.in_context(module, resolve_target(target, module), bool(fast_math), line_info)
    artefact = artefact_for(recipe, {})
    for text, span in artefact.warnings:
        warnings.warn(f"{text}\n{span.excerpt()}" if span else text, PerformanceWarning, stacklevel=_caller_level())
    return link(recipe, artefact, contextvars.copy_context() if recipe.has_own_passes else None)


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside tir, for the function that calls this."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(modules, 1) if not name.startswith("tir.")), 1)


def artefact_for(recipe: Recipe, cubins: Mapping[str, bytes]) -> Artefact:
    """From the disk cache, or else compiled and put there. `cubins` is for `generate`."""
    # A PassContext changes the passes, or at least wants to see them run.
    cache = None if PassContext.is_entered() else open_cache()
    if cache is None:
        return _generate(recipe, cubins)
    # The key has the program's names, which reach the generated code, but not where its text is. An entry refers to
    # the positions by number, so its errors show the lines of whichever program finds it. Only a cubin with
    # line information is tied to them.
    try:
        flat = FlatModule.of(recipe.program)
    except UnstorableError:
        return _generate(recipe, cubins)
    tools = nvrtc.version() if recipe.target.device == "cuda" else None
    lines = [(span.source.name, span.line) for span in flat.spans] if recipe.line_info else None
    inputs = (flat.table, recipe.target.to_dict(), recipe.fast_math, tools, lines)
    if entry := cache.get(key_of(inputs)):
        sections = unpack(entry)
        return Artefact.from_sections(sections, flat.spans + spans_in(sections))
    artefact, positions = _generate(recipe, cubins), Positions()
    for span in flat.spans:
        positions.number(span)
    if not (artefact.cubin and artefact.device_source in cubins):  # A cubin that was handed in is another NVRTC's.
        with contextlib.suppress(UnstorableError):
            # The key is made again, since the build may have imported a file that has been edited meanwhile.
            cache.put(key_of(inputs), pack(artefact.to_sections(positions, len(flat.spans))))
    return artefact


def _generate(recipe: Recipe, cubins: Mapping[str, bytes]) -> Artefact:
    from tir.codegen.generate import generate  # A program that finds all its builds need not wait for the back ends.

    return generate(recipe, cubins)


def link(recipe: Recipe, artefact: Artefact, context: contextvars.Context | None = None) -> Module:
    """`context` is that of the build, if it had passes of its own and was in this process."""
    functions = {name: entry.fastest_path() for name, entry in _entries(recipe, artefact, context).items()}
    if artefact.lowered is not None and recipe.target.has_checks:
        from tir.codegen.dry_run import DryRun

        dry_run = DryRun(recipe.program, artefact.scheduled, artefact.lowered, recipe.target)
        functions |= {name: dry_run.before(name, each) for name, each in functions.items() if name in recipe.program}
    for each in artefact.entries:
        functions.setdefault(each.public_name, functions[each.signature.name])
    return Module(functions, recipe, artefact)


def _entries(recipe: Recipe, artefact: Artefact, context: contextvars.Context | None) -> dict[str, "HostFunction"]:
    # These import llvmlite, which a program that never builds need not wait for.
    from tir.runtime import services
    from tir.runtime.entry import HostFunction

    @functools.cache
    def rebuilt(arch: str) -> dict[str, HostFunction]:
        return _entries(*_for_other_gpu(recipe, arch, context), context)

    device = _device(recipe, artefact)
    symbols = [entry.symbol for entry in artefact.entries]
    library = jit.Library(artefact.host_object, symbols, services.addresses(artefact.imports))

    def entry(point: EntryPoint) -> HostFunction:
        name = point.signature.name
        # The unscheduled fallback would lack the passes that were added to this build.
        on_overlap = (
            _unscheduled_fallback(recipe, name)
            if point.has_unscheduled_fallback and not recipe.has_own_passes
            else None
        )
        return HostFunction(
            point.signature,
            library,
            point.symbol,
            artefact.failures,
            device,
            on_overlap,
            lambda arch: rebuilt(arch)[name],
        )

    return {point.signature.name: entry(point) for point in artefact.entries}


@entry_point
def _for_other_gpu(recipe: Recipe, arch: str, context: contextvars.Context | None) -> tuple[Recipe, Artefact]:
    """From the program, since the schedules and the host code depend on the architecture too."""
    reason = f"this module was built for {recipe.target.options['arch']}, and the call is on a GPU that is {arch}"
    if recipe.has_own_passes and context is None:
        hint = "build it here under the same PassContext"
        raise TirError(f"{reason}. It cannot be rebuilt, since passes were added or disabled", hint=hint)
    other = recipe._replace(target=with_arch(recipe.target, arch))
    try:
        # A PassContext around the call has no say in this module.
        return other, (context or contextvars.Context()).copy().run(artefact_for, other, {})
    except TirError as error:
        raise TirError(f"{reason}. Rebuilding it failed: {error.message}", error.span, error.hint) from None


def with_arch(target: Target, arch: str) -> Target:
    return Target(target.kind, {**target.options, "arch": arch})


def _unscheduled_fallback(recipe: Recipe, name: str) -> Callable[..., Any]:
    """The function without its automatic schedule, which takes arrays that alias. It is built when first called."""

    @functools.cache
    def built() -> Callable[..., Any]:
        plain = {key: func.with_attr(IS_SCHEDULED, True) for key, func in recipe.program.items()}
        program = IRModule(plain, recipe.program.attrs)
        # In an empty context, since a PassContext around the call has no say in this module.
        return contextvars.Context().run(build, program, recipe.target, fast_math=recipe.fast_math)[name]

    return lambda *args: built()(*args)


def _device(recipe: Recipe, artefact: Artefact) -> Device:
    if artefact.lowered is not None:
        from tir.interpreter.device import Simulator  # It imports the interpreter, which no other target needs.

        return Simulator(artefact.lowered, list(artefact.kernels), recipe.target.has_checks)
    if recipe.target.device == "cuda":
        return CudaDevice(
            artefact.cubin, recipe.target.options["arch"], list(artefact.kernels.values()), artefact.failures
        )
    return Device()
