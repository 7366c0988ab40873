"""Times TileLang's own examples on tir and on TileLang, which must be installed, and their cold builds."""

import argparse
import importlib
import json
import multiprocessing
import re
import runpy
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from timing import device_time

_PROCESSES = {"tir": 5, "TileLang": 11}  # They build in parallel, and time one at a time.
_TRIALS = 15


class Result(NamedTuple):
    seconds: float
    build_seconds: float
    magnitudes: list[float]  # Of the outputs, to compare.


def _import_as_tilelang() -> None:
    """What changing the imports of each example would do."""
    importlib.import_module("tir.tile.language")
    for name in [each for each in sys.modules if each.startswith("tir.tile")]:
        own = name.removeprefix("tir.tile")
        aliases = [f"tilelang{own}", *[own[1:]] * own.startswith(".tvm")]
        sys.modules.update(dict.fromkeys(aliases, sys.modules[name]))


def _build(folder: Path, case: dict[str, Any]) -> tuple[Any, float]:
    file, name = case["function"].split(":")
    sys.path.insert(0, str((folder / file).parent))
    sys.modules.pop("utils", None)  # Several folders have one.
    function, language = runpy.run_path(f"{folder / file}.py")[name], sys.modules["tilelang.language"]
    values = {
        key: getattr(language, each) if isinstance(each, str) else each for key, each in case["arguments"].items()
    }
    start = time.perf_counter()
    return getattr(function, "jit_impl", function).compile(**values), time.perf_counter() - start


def _inputs(kernel: Any, sizes: dict[str, int]) -> list[Any]:
    """Random, but for the masks and the ranges, which let all of the work be done."""
    import torch

    torch.manual_seed(0)
    func, outputs = kernel.prim_func, {at % len(kernel.params) for at in kernel.out_idx or ()}
    tensors = []
    for at, param in ((at, each) for at, each in enumerate(kernel.params) if at not in outputs):
        shape, dtype = [eval(str(size), {}, sizes) for size in param.shape], param.torch_dtype()
        name = func.buffer_map[func.params[at]].name.lower()
        if dtype.is_floating_point:
            tensor = torch.randn(shape, device="cuda") / 2 + 6 * ("lse" in name)
        elif re.search("mask|start|ks$|end|ke$", name):
            stop = sizes.get("seq_len_kv", sizes.get("seq_len", 0)) * bool(re.search("end|ke$", name))
            tensor = torch.full(shape, stop or int("mask" in name), device="cuda")
        else:
            tensor = torch.randint(
                4 if "scale" in name else 1024 if dtype is torch.int32 else 100, shape, device="cuda"
            )
        tensors.append(tensor.to(dtype))
    return tensors


def _measure(kernel: Any, build_seconds: float, sizes: dict[str, int]) -> Result:
    inputs = _inputs(kernel, sizes)
    returned = kernel(*inputs)
    outputs = [each for each in (returned if isinstance(returned, list | tuple) else [returned]) if each is not None]
    magnitudes = [float(each.flatten()[::7].float().nan_to_num(0, 0, 0).abs().mean()) for each in outputs or inputs]
    trial = device_time(lambda: kernel(*inputs))
    return Result(statistics.median(trial() for _ in range(_TRIALS)), build_seconds, magnitudes)


def _work(side: str, folder: Path, cases: dict[str, Any], ready: Any, turn: Any, results: Any) -> None:
    import torch

    if side == "tir":
        _import_as_tilelang()
    importlib.import_module("tilelang.language")
    sys.modules["tilelang"].disable_cache()
    torch.cuda.init()
    built = {}
    for name, case in cases.items():
        try:
            built[name] = _build(folder, case)
        except Exception:
            results.put(((name, side), traceback.format_exc(limit=-1)))
    ready.wait()
    for name, kernel in built.items():
        with turn:
            try:
                results.put(((name, side), _measure(*kernel, cases[name].get("sizes", {}))))
            except Exception:
                results.put(((name, side), traceback.format_exc(limit=-1)))
            torch.cuda.empty_cache()
    ready.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder `examples` of TileLang 0.1.13")
    parser.add_argument("--only", default="", metavar="REGEX")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    cases = json.loads(Path(__file__).with_name("tilelang_cases.json").read_text(encoding="utf-8"))
    cases = [each for each in cases.items() if re.search(options.only, each[0])]
    shares = [(side, dict(cases[at::count])) for side, count in _PROCESSES.items() for at in range(count)[: len(cases)]]
    shared = context.Barrier(len(shares)), context.Lock(), context.Queue()
    for side, own in shares:
        context.Process(target=_work, args=(side, options.folder.resolve(), own, *shared), daemon=True).start()
    results = dict(shared[2].get(timeout=600) for _ in range(2 * len(cases)))

    speedups, builds = [], []
    print(f"{'':<20}{'tir, us':>10}{'TileLang':>10}{'speedup':>9}{'build, s':>10}{'TileLang':>10}")
    for name, _ in cases:
        ours, theirs = (results[name, side] for side in _PROCESSES)
        if isinstance(ours, str) or isinstance(theirs, str):
            print(name, ours, theirs)
            continue
        speedups.append(theirs.seconds / ours.seconds)
        builds.append(ours.build_seconds / theirs.build_seconds)
        agree = all(abs(a - b) <= abs(b) / 100 for a, b in zip(ours.magnitudes, theirs.magnitudes, strict=True))
        times = f"{ours.seconds * 1e6:10.1f}{theirs.seconds * 1e6:10.1f}{speedups[-1]:9.2f}"
        print(f"{name:<20}{times}{ours.build_seconds:10.1f}{theirs.build_seconds:10.1f}", "DIFFERENT" * (not agree))
    for what, ratios in (("Speedup", speedups), ("Build time, over TileLang's", builds)):
        print(f"{what}: geometric mean {statistics.geometric_mean(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
