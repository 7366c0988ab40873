"""Times the candidate configs of random GEMMs and normalisations on this GPU, and refits the cost model to them.

Each case's line has the time of every candidate, the default first. With --write, the rates go into the source.
"""

import argparse
import math
import multiprocessing
import random
import re
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tir
from tir.ir.target import Gpu, gpu_of
from tir.tools.autotune import example_arguments
from tir.transforms.autoschedule import offered_candidates
from tir.transforms.autoschedule.choices import CANDIDATES
from tir.transforms.autoschedule.gpu import cost_model
from tir.transforms.autoschedule.gpu.cost_model import Rates, Workload, cycles, rates_of
from tir.transforms.targets import resolve_target

Timed = Sequence[tuple[Workload, float]]  # The candidates of one case, with their seconds.

_PRIOR = 0.002  # How much a rate is held to its old value. One that the cases say nothing of then stays.


def cases(count: int, seed: int) -> Iterator[tuple[Any, ...]]:
    """The name of a workload, and its arguments."""
    dice = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(dice.uniform(math.log(low), math.log(high))) / 16) * 16

    for _ in range(count):
        yield "linear", size(32, 8192), size(256, 16384), size(256, 16384)
        length = size(64, 262144)
        yield (
            dice.choice(["softmax", "rms_norm", "layer_norm"]),
            2**26 // length,
            length,
            dice.choice(["float16", "float32"]),
        )


def error(rates: Rates, timed: Sequence[Timed], gpu: Gpu) -> float:
    """The variance of the log of the model's error within a case. Only the candidates' ratios decide a choice."""
    misses = [[math.log(cycles(work, gpu, rates) / seconds) for work, seconds in case] for case in timed]
    return statistics.fmean(map(statistics.pvariance, misses))


def fit(start: Rates, timed: Sequence[Timed], gpu: Gpu) -> Rates:
    """By coordinate descent on the logs of the rates."""

    def loss(rates: Rates) -> float:
        drift = statistics.fmean(math.log(new / old) ** 2 for new, old in zip(rates, start, strict=True))
        return error(rates, timed, gpu) + _PRIOR * drift

    best, step = start, 2.0
    while step > 1.01:
        moves = [best._replace(**{name: each * by}) for name, each in best._asdict().items() for by in (step, 1 / step)]
        better = min(best, *moves, key=loss)
        best, step = better, step if better is not best else math.sqrt(step)
    return Rates(*(float(f"{each:.3g}") for each in best))


def with_row(source: str, arch: str, rates: Rates) -> str:
    """The text of cost_model.py with this architecture's row replaced or added."""
    row = f'    "{arch}": Rates({", ".join(f"{each:g}" for each in rates)}),\n'
    replaced, count = re.subn(rf'    "{arch}": Rates\(.*\n', row, source)
    return replaced if count else re.sub(r"(?s)(\nRATES = \{.*?\n)\}", rf"\1{row}}}", source, count=1)


def measure(chosen: Sequence[tuple[Any, ...]], target: Any) -> Iterator[Timed]:
    import workloads

    funcs = [getattr(workloads, name)(*sizes) for name, *sizes in chosen]
    offered = [next(iter(offered_candidates(func, target)), ()) for func in funcs]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        builds = [
            [pool.submit(tir.build, func.with_attr(CANDIDATES, [at]), target) for at in range(len(candidates))]
            for func, candidates in zip(funcs, offered, strict=True)
        ]
    for case, func, candidates, modules in zip(chosen, funcs, offered, builds, strict=True):
        with example_arguments(func, target, {}) as args:
            times = [tir.benchmark(each.result(), *args, seconds=0.03).median for each in modules]
        pairs = list(zip(candidates, times, strict=True))
        print(*case, *(f"\n  {seconds * 1e6:9.1f} us  {each.config}" for each, seconds in pairs))
        if len(modelled := [(each.workload, seconds) for each, seconds in pairs if each.workload]) > 1:
            yield modelled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=16, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true")
    options, target = parser.parse_args(), resolve_target("cuda")
    gpu, timed = gpu_of(target), list(measure(list(cases(options.draws, options.seed)), target))
    old, new = rates_of(gpu), fit(rates_of(gpu), timed, gpu)
    for rates in (old, new):
        print(f"{rates}: ratios are off by {math.sqrt(error(rates, timed, gpu)):.1%}")
    if options.write:
        path = Path(cost_model.__file__)
        path.write_text(with_row(path.read_text(encoding="utf-8"), gpu.arch.rstrip("af"), new), encoding="utf-8")


if __name__ == "__main__":
    main()
