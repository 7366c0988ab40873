"""What the rules assume of a GPU. It follows from the architecture, so that a build does not depend on the card."""

from tir.ir import Target
from tir.runtime.limits import capability_of

REGISTER_BYTES = 4
SECTOR_BYTES = 32  # The least that moves between the caches.
_MULTIPROCESSORS = {70: 80, 75: 40, 80: 108, 86: 84, 89: 128, 100: 148}


def multiprocessors(target: Target) -> int:
    return _MULTIPROCESSORS.get(capability_of(target.options["arch"]), 132)
