"""Times every GPU kernel of the other benchmarks, and random shapes that nothing was tuned on. Saves the ratios."""

import argparse
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fusions
import gpu_kernels
import tensor_cores
from timing import in_turns


class Figure(NamedTuple):
    group: str
    name: str
    of_peer: float  # Our speed as a share of the fastest peer's.
    line: str


def _between(generator: random.Random, low: float, high: float) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def random_kernels(generator: random.Random) -> Iterator[gpu_kernels.Case]:
    for workload in gpu_kernels.ON_MATRICES:
        for multiple in (1, 8):
            columns = _between(generator, 64, 65536) // multiple * multiple
            yield gpu_kernels.Case(workload, (_between(generator, 1 << 24, 1 << 26) // columns, columns), of_peer=0.9)


def random_products(generator: random.Random) -> Iterator[tensor_cores.Case]:
    for _ in range(6):
        m, n, k = _between(generator, 16, 8192), *(_between(generator, 64, 1024) * 8 for _ in range(2))
        yield tensor_cores.Case("linear", (m, n, k), {"cuBLAS": 0.85})


def _figure(group: str, case: Any, times: dict[str, float] | str) -> Figure:
    if isinstance(times, str):
        figure = Figure(group, str(case), math.nan, f"{case}: {times}")
    elif isinstance(case, tensor_cores.Case):
        peer = min(times[each] for each in case.targets)
        figure = Figure(group, str(case), peer / times["tir"], tensor_cores.line(case, times))
    else:
        peer = min(times["eager"], times["compile"])
        figure = Figure(group, str(case), peer / times[str(case)], gpu_kernels.line(case, times))
    print(figure.line, flush=True)
    return figure


def measure(seed: int) -> Iterator[Figure]:
    generator = random.Random(seed)
    drawn = [*random_kernels(generator), *random_products(generator)]
    kinds = {
        **dict.fromkeys(gpu_kernels.short_rows(), "Short rows"),
        **{each: "Odd and symbolic" if each.of_peer == 0.9 else "Loops" for each in gpu_kernels.cases()},
        **{each: "Random shapes" for each in drawn if isinstance(each, gpu_kernels.Case)},
    }
    groups = gpu_kernels.by_shape(list(kinds))
    for group, times in zip(groups, in_turns(gpu_kernels.prepare, [(each, True) for each in groups]), strict=True):
        yield from (_figure(kinds[case], case, times) for case in group)
    fused = fusions.MEMORY_BOUND + fusions.OF_MODELS
    for case, times in zip(fused, in_turns(fusions.prepare, [(each, True) for each in fused]), strict=True):
        yield _figure("Fusions", case, times)
    products = [*tensor_cores.cases(), *(each for each in drawn if isinstance(each, tensor_cores.Case))]
    for product, times in zip(products, in_turns(tensor_cores.prepare, [(each,) for each in products]), strict=True):
        yield _figure("Random shapes" if product in drawn else "Tensor cores", product, times)


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON file to write, which chart.py draws")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    options = parser.parse_args()
    figures = [each._asdict() for each in measure(options.seed)]
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    options.figures.write_text(json.dumps({"machine": machine, "figures": figures}, indent=1))


if __name__ == "__main__":
    main()
