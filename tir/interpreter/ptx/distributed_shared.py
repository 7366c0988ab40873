"""Distributed shared memory: a store to another block of the cluster."""

import numpy as np

from tir.interpreter import access
from tir.interpreter.faults import ThreadFault
from tir.interpreter.memory import Location, Site
from tir.interpreter.ptx.instructions import checked_operand, instruction, running
from tir.interpreter.ptx.mbarrier import MBarriers, block_of_rank, by_barrier
from tir.interpreter.threads import Threads
from tir.ir.meaning import Value


@instruction("store_in", needs_clocks=True)
def _store_in(
    threads: Threads, site: Site, location: Location, rank: Value, value: Value, signal: Location | None = None
) -> None:
    memory, who = checked_operand(threads, location, location.element.bytes), running(threads)
    blocks = block_of_rank(threads, site, who, threads.of_active(rank))
    is_remote = blocks != threads.block_number[who]
    # A thread that knows of anything that the block has done knows that it has started.
    if (is_early := is_remote & ~threads.clocks.follows(who, blocks * threads.per_block, 0)).any():
        message = (
            f"the block that T.store_in writes may not have started{threads.describe(int(who[is_early.argmax()]))}"
        )
        raise ThreadFault(message, site.span, hint="begin the kernel with T.cluster_sync()")
    visitors = zip(who[is_remote].tolist(), blocks[is_remote].tolist(), strict=True)
    threads.state(MBarriers).visits |= dict.fromkeys(visitors, threads.clocks.tick(site.span))
    own = memory.copy_of_thread
    memory.copy_of_thread = np.array(threads.block_number)
    memory.copy_of_thread[who] = blocks
    try:
        access.store(threads, location, value)
    finally:
        memory.copy_of_thread = own
    for barrier, senders in by_barrier(threads, site, signal, blocks) if signal else ():
        for thread in senders.tolist():
            barrier.deliver(site, thread, location.element.bytes, is_cluster_wide=True)
