"""The commands that take a file. Each gives the text to print."""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path

from tir.analysis import verify_well_formed
from tir.analysis.launch import has_threads
from tir.codegen.build import build as build_module
from tir.errors import TirError, did_you_mean
from tir.ir import IRModule, PrimFunc, Target
from tir.ir.function import as_module
from tir.recursion import usual_limit
from tir.script.text import programs_in
from tir.tools.listings import device_side, host_side, ptx_and_log
from tir.tools.report import render
from tir.tools.trace import LoweringTrace, trace_lowering
from tir.transforms.pipeline import lower_module
from tir.transforms.targets import resolve_target
from tir.transforms.verify_accesses import VerifyBounds


def check(options: Namespace) -> str:
    programs = _read(options.file, options.name)
    for program in programs.values():
        verify_well_formed(program)
        VerifyBounds()(as_module(program))
        if options.target:
            build_module(program, options.target)
    outcome = f"well-formed, and builds for {options.target}" if options.target else "well-formed"
    return "\n".join(f"{options.file}: `{name}` is {outcome}" for name in programs)


def lower(options: Namespace) -> str:
    _, module, target = _choose(options, wants_gpu=options.emit in ("cuda", "ptx"))
    if options.list_passes:
        return _pass_list(trace_lowering(module, target))
    if options.after is not None:
        return trace_lowering(module, target, until=options.after).text_after(options.after)
    if options.emit == "ir":
        return lower_module(module, target).script()
    if options.emit == "llvm":
        return host_side(module, target, options.fast_math).host_source
    code = device_side(lower_module(module, target))
    if not code.text:
        hint = "bind a loop to threads" if target.is_gpu else "pass --target cuda"
        raise TirError(f'the program has no kernel when it is built for "{target.kind}"', hint=hint)
    return code.text if options.emit == "cuda" else ptx_and_log(code, target, options.fast_math)[0]


def build(options: Namespace) -> str:
    name, module, target = _choose(options)
    built = build_module(module, target, fast_math=options.fast_math)
    built.export(options.output)
    return f"wrote {options.output}: `{name}` for {built.target}"


def explain(options: Namespace) -> str:
    name, module, target = _choose(options)
    trace = trace_lowering(module, target)
    page, error = render(trace, name, options.file.name, options.fast_math)
    options.output.write_text(page, encoding="utf-8", errors="backslashreplace")
    if error:
        print(f"wrote {options.output}, as far as the error")
        raise error
    return f"wrote {options.output}"


def _pass_list(trace: LoweringTrace) -> str:
    if trace.error:
        raise trace.error
    return "\n".join(f"{run.label:<40}changes the IR" if run.is_change else run.label for run in trace.runs)


def _read(path: Path, name: str | None) -> dict[str, PrimFunc | IRModule]:
    """Run a file as Python would, with its folder on the path, but not as `__main__`."""
    text, whole_path = path.read_bytes(), path.resolve()
    before = sys.path, sys.argv
    sys.path, sys.argv = [str(whole_path.parent), *sys.path], [str(path)]
    try:
        # The file may change the working folder, and the output's name is relative to this one.
        with contextlib.chdir("."), usual_limit:
            programs = programs_in(text, str(path), {"__file__": str(whole_path)})
    except SystemExit:
        raise TirError(f"{path} exits when it is run", hint='put that under `if __name__ == "__main__":`') from None
    finally:
        sys.path, sys.argv = before
    if name is None:
        return programs
    if name not in programs:
        hint = did_you_mean(name, programs) or f"it has {', '.join(programs)}"
        raise TirError(f"{path} defines no `{name}`", hint=hint)
    return {name: programs[name]}


def _choose(options: Namespace, wants_gpu: bool = False) -> tuple[str, IRModule, Target]:
    programs = _read(options.file, options.name)
    *others, name = programs
    if others:
        print(f"tir: taking `{name}`, the last in {options.file}; --name chooses from {', '.join(programs)}")
    module = as_module(programs[name])
    needs_gpu = any(has_threads(func) and not func.target for func in module.values())
    return name, module, resolve_target(options.target or ("cuda" if wants_gpu or needs_gpu else None), module)
