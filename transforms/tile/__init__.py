"""From tile kernels to threads and intrinsics. Each pass leaves a program that can be printed and interpreted.

legalize.py           reduces the operations to a few, and makes the versions that the call chooses among
infer_layouts.py      chooses instructions (gemm.py, gemm_fma.py), gives layouts, and inserts conversions
specialize_warps.py   gives the copies of pipelined loops to a producer warpgroup, where TMA (tma.py) can make some
pipeline_loops.py     prefetches them with cp.async otherwise. Both find the copies with producers.py
gemm_waits.py         lets each wgmma run on until its result is needed
shared_memory.py      lets tiles whose live ranges are disjoint share memory
lower.py              writes each operation out for one thread: loops.py, reduce.py, gemm.py and tma.py
host.py               does all of this for a CPU
"""
