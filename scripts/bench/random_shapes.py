"""Times the loops and the products at shapes that are drawn at random, and lists them from the worst to the best."""

import argparse
import math
import random
from collections.abc import Iterator

import gpu_kernels
import tensor_cores
from figures import Figure, of_loops, of_products

_PRODUCTS_PER_DRAW = 3


def _between(generator: random.Random, low: float, high: float) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def loops(seed: int, draws: int) -> Iterator[gpu_kernels.Case]:
    """Matrices of 16 to 64 million elements, whose rows suit vectors of each width alike."""
    generator = random.Random(seed)
    for _ in range(draws):
        for workload in gpu_kernels.ON_MATRICES:
            multiple, dtype = generator.choice((1, 2, 4, 8)), generator.choice(("float16", "float32"))
            columns = _between(generator, 8, 1 << 17) // multiple * multiple
            sizes = _between(generator, 1 << 24, 1 << 26) // columns, columns
            for is_symbolic in (False, True):
                yield gpu_kernels.Case(workload, sizes, of_peer=0.9, is_symbolic=is_symbolic, dtype=dtype)


def products(seed: int, draws: int) -> Iterator[tensor_cores.Case]:
    generator = random.Random(seed)
    for _ in range(draws * _PRODUCTS_PER_DRAW):
        m, n, k = _between(generator, 16, 8192), *(_between(generator, 64, 1024) * 8 for _ in range(2))
        yield tensor_cores.Case("linear", (m, n, k), {"cuBLAS": 0.85})


def thin_products(seed: int, draws: int) -> Iterator[tensor_cores.Case]:
    """As in decoding a few sequences at once."""
    generator = random.Random(seed)
    for dtype in ("bfloat16", "float32") * draws:
        m, n, k = _between(generator, 2, 16), *(_between(generator, 128, 2048) * 8 for _ in range(2))
        yield tensor_cores.Case("linear", (m, n, k), {"cuBLAS": 0.85}, dtype)


def float32_products(seed: int, draws: int) -> Iterator[tensor_cores.Case]:
    return (case._replace(targets={"cuBLAS": 0.75}, dtype="float32") for case in products(seed, draws))


def measure(seed: int, draws: int) -> Iterator[Figure]:
    yield from of_loops(dict.fromkeys(loops(seed, draws), "Random shapes"))
    kinds = {
        "Random products": products,
        "Random thin products": thin_products,
        "Random float32 products": float32_products,
    }
    yield from of_products({group: draw(seed, draws) for group, draw in kinds.items()})


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--draws", type=int, default=10, help="the number of shapes for each workload")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    options = parser.parse_args()
    for figure in sorted(measure(options.seed, options.draws), key=lambda each: each.of_peer):
        print(figure.line)


if __name__ == "__main__":
    main()
