"""Instructions that keep no state: approximate math, prefetch, `elect`, and a thread's position on the GPU."""

import numpy as np

from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import CodeSite, Location
from tir.interpreter.ptx.instructions import instruction, running
from tir.interpreter.threads import Threads
from tir.ir.meaning import Value
from tir.ir.target import WARP_SIZE

MULTIPROCESSORS = 4  # So few that a persistent kernel loops even over a small problem.


@instruction("exp2_approx")
def _exp2(threads: Threads, site: CodeSite, x: Value) -> Value:
    power = np.exp2(x)
    return power * (power >= np.finfo(np.float32).tiny)


@instruction("reciprocal_approx")
def _reciprocal(threads: Threads, site: CodeSite, x: Value) -> Value:
    tiny = np.finfo(np.float32).tiny
    reciprocal = np.float32(1) / np.where(np.abs(x) < tiny, x * np.float32(0), x)
    return np.where(np.abs(reciprocal) < tiny, reciprocal * np.float32(0), reciprocal)[()]


@instruction("prefetch_l2")
def _prefetch(threads: Threads, site: CodeSite, element: Location) -> None:
    """It changes no value, and on a GPU no address makes it fail."""


@instruction("cluster_rank")
def _cluster_rank(threads: Threads, site: CodeSite) -> Value:
    return (threads.block_number % threads.cluster).astype(np.int32)


@instruction("elect", WARP_SIZE)
def _elect(threads: Threads, site: CodeSite) -> Value:
    # The warp has converged at the statement, but a condition within it may leave some of its threads out.
    who = running(threads)
    _, firsts, counts = np.unique(who // WARP_SIZE, return_index=True, return_counts=True)
    if (counts < WARP_SIZE).any():
        where = threads.describe(int(who[firsts[counts.argmin()]]))
        raise ThreadFault(f"all threads of a warp must reach T.elect, but only {counts.min()} do{where}", site.span)
    return np.arange(len(threads.block_number)) % WARP_SIZE == 0


@instruction("multiprocessor_count")
def _multiprocessor_count(threads: Threads, site: CodeSite) -> Value:
    return np.int32(MULTIPROCESSORS)
