"""The whole benchmark: kernels at listed and at random shapes, the library's kernels, tile programs, and models.

The parts run one after another, each on all the cores, so that the GPU is otherwise idle while one is timed.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import fusions
import gpu_kernels
import random_shapes
import tensor_cores
from figures import Figure, of_fusions, of_gemms, of_loops

SCRIPTS = (
    "gemms", "model_ops", "attention", "sorting", "scatters", "scheduled_gemms", "tiles", "tilelang_examples", "models",
    "checks", "jit_calls", "run",
)  # fmt: skip


def measure(seed: int, draws: int) -> Iterator[Figure]:
    listed = {each: "Odd and symbolic" if each.speedup == 0.9 else "Loops" for each in gpu_kernels.cases()}
    yield from of_loops(dict.fromkeys(gpu_kernels.short_rows(), "Short rows") | listed)
    yield from of_fusions("Fusions", fusions.MEMORY_BOUND + fusions.OF_MODELS)
    yield from of_gemms({"Tensor cores": tensor_cores.cases()})
    yield from random_shapes.measure(seed, draws)


def save_kernels(options: argparse.Namespace) -> None:
    import torch

    figures = []
    for figure in measure(options.seed, options.draws):
        print(figure.line, flush=True)
        figures.append(figure._asdict())
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    options.figures.write_text(json.dumps({"machine": machine, "figures": figures}, indent=1))


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ("kernels", *SCRIPTS)
    parser.add_argument("figures", type=Path, help="the JSON file for the kernels' ratios, which chart.py draws")
    parser.add_argument("--tilelang", metavar="FOLDER", help="TileLang's examples, which are otherwise left out")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    random_shapes.add_options(parser)
    options, failed = parser.parse_args(), []
    # Each compiles on two cores, and the GPU's memory holds about eight models at once.
    processes = min(max(len(os.sched_getaffinity(0)) // 2, 1), 8)
    arguments = {"tilelang_examples": [options.tilelang], "models": ["--processes", str(processes)]}
    for part in (each for each in options.parts if options.tilelang or each != "tilelang_examples"):
        print(f"\n== {part}", flush=True)
        if part == "kernels":
            save_kernels(options)
        elif subprocess.call([sys.executable, Path(__file__).with_name(f"{part}.py"), *arguments.get(part, ())]):
            failed.append(part)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
