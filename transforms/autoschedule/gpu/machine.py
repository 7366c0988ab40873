"""What the rules take to be the same on every GPU. For the rest, they ask the target's record."""

from tir.ir.target import DEFAULT_GPU

MAX_THREADS = DEFAULT_GPU.max_threads
VECTOR_BYTES = DEFAULT_GPU.vector_bytes
REGISTER_BYTES = 4
SECTOR_BYTES = 32  # The least that moves between the caches.
LINE_BYTES = 128  # Of the caches.
MIN_THREADS = 128  # Of a block.
# What a thread loads at a time, so that a multiprocessor's threads keep the memory busy, and what its registers hold.
LOADED_BYTES, MAX_ELEMENTS = 64, 32
