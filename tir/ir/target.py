"""Targets: the kinds that tir builds for, and the record of what each GPU allows and which instructions it has.

Passes and back ends ask the record, as in `"tma" in gpu.features`, and never test the name of an architecture.

To add an NVIDIA architecture, give it a row in `_NVIDIA_ARCHS`. To add an instruction, name its feature in
`_NVIDIA_FEATURES` and in its `Intrinsic`. To add a kind of target:
1. give it a row in `KINDS`, with a function like `nvidia_gpu` that makes its `Gpu` record;
2. write its back end in a folder of `codegen`, and call that from `codegen/generate.py`;
3. write its `runtime.device.Device`, and choose that in `codegen/build.py`.
"""

import functools
import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tir.errors import Located, TirError


@dataclass(frozen=True)
class Gpu:
    """One architecture. It says nothing of a particular card, so that a build does not depend on the machine."""

    arch: str
    is_supported: bool  # An older one can be named, and given to single passes, but not built for.
    subgroup_size: int  # The threads of a warp.
    max_threads: int  # In a block.
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]
    max_static_shared_bytes: int
    max_shared_bytes: int  # For a block, static and dynamic together.
    max_local_bytes: int  # For a thread.
    registers: int  # In a multiprocessor, of 32 bits each.
    multiprocessors: int  # On a typical card. This guides schedules, and no result depends on it.
    vector_bytes: int  # The widest load or store.
    saturating_casts: frozenset[tuple[str, str]]  # The float-to-integer conversions that saturate in hardware.
    features: frozenset[str]

    @property
    def launch_limits(self) -> str:
        return (
            f"a block has at most {self.max_threads} threads within {self.max_block}, "
            f"and a grid is at most {self.max_grid}"
        )

    def atomic_add_bytes(self, dtype: str) -> int:
        """The widest vector of this type that one instruction adds to global memory, or 0."""
        if "vector_atomics" in self.features:
            return self.vector_bytes if dtype in ("float16", "bfloat16", "float32") else 0
        return 4 if dtype == "float16" else 0

    def check_launch(self, grid: Sequence[int], block: Sequence[int], at: Located | None = None) -> None:
        fits = all(size <= limit for size, limit in zip((*grid, *block), self.max_grid + self.max_block, strict=True))
        if not fits or math.prod(block) > self.max_threads:
            shape = f"a grid of {tuple(grid)} with blocks of {tuple(block)} threads"
            raise TirError(f"cannot launch {shape}: {self.launch_limits}", at)

    def require(self, feature: str, user: str, at: Located | None = None) -> None:
        """Refuse `user`, such as "T.mma", unless this GPU has the feature."""
        if feature not in self.features:
            first = _NVIDIA_FEATURES[feature]
            needed = first if _is_arch_specific(first) else f"{first} or later"
            raise TirError(f"{user} needs {needed}, and the target is {self.arch}", at)


# NVIDIA.

WARP_SIZE = 32  # For code that is about PTX itself. A pass asks for `Gpu.subgroup_size`.

_DEFAULT_ARCH = "sm_90a"
_MIN_CAPABILITY = 70

# By compute capability: the KiB of shared memory that a block can have, and the multiprocessors of a typical card.
_NVIDIA_ARCHS = {
    70: (96, 80),
    72: (96, 132),
    75: (64, 40),
    80: (163, 108),
    86: (99, 84),
    87: (163, 132),
    89: (99, 128),
    90: (227, 132),
    100: (227, 148),
    103: (227, 132),
    110: (227, 132),
}
_UNLISTED_ARCH = (99, 132)

# The first architecture that has each feature. Later ones have it too, unless that name ends in "a".
_NVIDIA_FEATURES = {
    "approximate_math": "sm_70",
    "cooperative_launch": "sm_70",
    "inline_ptx": "sm_70",
    "multiprocessor_count": "sm_70",
    "named_barriers": "sm_70",
    "prefetch": "sm_70",
    "ldmatrix": "sm_75",
    "bfloat16_fma": "sm_80",
    "cp_async": "sm_80",
    "mbarrier": "sm_80",
    "mma": "sm_80",
    "fp8_conversions": "sm_89",
    "fp8_mma": "sm_89",
    "bfloat16_comparisons": "sm_90",
    "clusters": "sm_90",
    "dependent_launch": "sm_90",
    "elect": "sm_90",
    "stmatrix": "sm_90",
    "tma": "sm_90",
    "vector_atomics": "sm_90",
    "setmaxnreg": "sm_90a",
    "wgmma": "sm_90a",
}


def _is_arch_specific(arch: str) -> bool:
    return arch.endswith("a")


def capability_of(arch: str) -> int:
    """The compute capability: 90 for "sm_90a"."""
    match = re.fullmatch(r"sm_(\d{2,3})[af]?", arch)
    if not match:
        raise _unknown_arch(arch)
    return int(match[1])


def _unknown_arch(arch: str) -> TirError:
    hint = f"write sm_{_MIN_CAPABILITY} or later, such as sm_80 or sm_90a"
    return TirError(f"cannot build for the architecture {arch!r}", hint=hint)


@functools.cache
def nvidia_gpu(arch: str) -> Gpu:
    capability = capability_of(arch)
    shared_kib, multiprocessors = _NVIDIA_ARCHS.get(capability, _UNLISTED_ARCH)
    return Gpu(
        arch=arch,
        is_supported=capability >= _MIN_CAPABILITY,
        subgroup_size=WARP_SIZE,
        max_threads=1024,
        max_block=(1024, 1024, 64),
        max_grid=(2**31 - 1, 65535, 65535),
        max_static_shared_bytes=48 * 1024,
        max_shared_bytes=shared_kib * 1024,
        max_local_bytes=512 * 1024,
        registers=64 * 1024,
        multiprocessors=multiprocessors,
        vector_bytes=16,
        saturating_casts=frozenset({("float32", "int32"), ("float32", "uint32")}),
        features=frozenset(
            feature
            for feature, first in _NVIDIA_FEATURES.items()
            if (arch == first if _is_arch_specific(first) else capability >= capability_of(first))
        ),
    )


DEFAULT_GPU = nvidia_gpu(_DEFAULT_ARCH)


# Kinds of target.


class TargetKind(NamedTuple):
    description: str
    options: tuple[str, ...]
    back_end: str  # The folder of `codegen` that writes its kernels. Host code is always LLVM's.
    device: str  # What runs them: "cpu", "cuda" or "simulator".
    make_gpu: Callable[[str], Gpu] | None = None  # From the option `arch`.


KINDS = {
    "llvm": TargetKind("this CPU", ("checks",), "llvm", "cpu"),
    "cuda": TargetKind("NVIDIA GPUs", ("arch", "checks"), "cuda", "cuda", nvidia_gpu),
    "cuda-sim": TargetKind("CUDA programs, run on the CPU", ("arch", "checks"), "cuda", "simulator", nvidia_gpu),
}

# What TVM's targets carry besides. None of it changes what tir builds.
_IGNORED_OPTIONS = frozenset({
    "host", "keys", "tag", "model", "device", "libs", "num-cores", "max_num_threads", "max_threads_per_block",
    "max_shared_memory_per_block", "thread_warp_size", "registers_per_block", "l2_cache_size_bytes", "mtriple",
})  # fmt: skip


@dataclass(frozen=True)
class Target:
    """A kind, such as "cuda", and its options. Script may name any kind, but only those in `KINDS` are built."""

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @staticmethod
    def of(description: "str | Mapping[str, Any] | Target", host: Any = None) -> "Target":
        """Read "cuda -arch=sm_80" or {"kind": "cuda", "arch": "sm_80"}."""
        if isinstance(description, Target):
            options = description.to_dict()
        elif isinstance(description, str):
            options = _read_words(description)
        elif isinstance(description, Mapping):
            options = {str(key): _plain(value) for key, value in description.items()}
        else:
            options = {}
        kind = options.pop("kind", None)
        if not isinstance(kind, str):
            raise TirError(
                f"{description!r} does not describe a target",
                hint='write "llvm", "cuda", "cuda -arch=sm_80" or {"kind": "cuda", "arch": "sm_80"}',
            )
        host = options.get("host") if host is None else host
        if host is not None:
            options["host"] = Target.of(host).to_dict()
        return Target(kind, dict(sorted(options.items())))

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.options}

    @property
    def is_gpu(self) -> bool:
        """A kind that tir cannot build, such as "metal", counts as one."""
        return self.kind not in KINDS or KINDS[self.kind].make_gpu is not None

    @property
    def gpu(self) -> Gpu | None:
        """None for the CPU, and for a kind that tir cannot build."""
        make_gpu = KINDS[self.kind].make_gpu if self.kind in KINDS else None
        return make_gpu(str(self.options.get("arch") or _DEFAULT_ARCH)) if make_gpu else None

    @property
    def device(self) -> str | None:
        return KINDS[self.kind].device if self.kind in KINDS else None

    @property
    def has_checks(self) -> bool:
        return bool(self.options.get("checks", True))

    def resolved(self, current_arch: Callable[[], str | None]) -> "Target":
        """With only the options that change a build, and its architecture. This refuses what tir cannot build."""
        kind = KINDS.get(self.kind)
        if kind is None:
            *others, last = (f'"{name}" ({each.description})' for name, each in KINDS.items())
            hint = f"the targets are {', '.join(others)} and {last}"
            raise TirError(f'tir cannot build for the target "{self.kind}"', hint=hint)
        for option, value in self.options.items():
            if option not in kind.options and option not in _IGNORED_OPTIONS and (option, value) != ("mcpu", "native"):
                hint = f"it takes -{' and -'.join(kind.options)}"
                hint += "" if self.is_gpu else ", and builds for this machine's processor"
                raise TirError(f'the target "{self.kind}" has no option `{option}`', hint=hint)
        checks = str(self.options.get("checks", True)).lower()
        if checks not in ("0", "1", "false", "true"):
            raise TirError(f"the option `checks` is 0 or 1, not {checks!r}")
        options = {} if checks in ("1", "true") else {"checks": 0}
        if kind.make_gpu is None:
            return Target(self.kind, options)
        arch = self.options.get("arch") or (kind.device == "cuda" and current_arch()) or _DEFAULT_ARCH
        if not kind.make_gpu(str(arch)).is_supported:
            raise _unknown_arch(str(arch))
        return Target(self.kind, {"arch": arch, **options})


def gpu_of(target: Target | None) -> Gpu:
    """The GPU to plan a kernel for. A pass that runs alone may find no target, or one with no record."""
    return (target and target.gpu) or DEFAULT_GPU


def _read_words(text: str) -> dict[str, Any]:
    try:
        kind, *words = shlex.split(text)
    except ValueError:
        return {}
    options: dict[str, Any] = {"kind": kind}
    remaining = iter(words)
    for word in remaining:
        key, has_value, value = word.lstrip("-").partition("=")
        if has_value:
            options[key] = int(value) if value.isdecimal() else value
        elif key in ("arch", "mcpu"):
            options[key] = next(remaining, "")
        else:
            options[key] = True
    return options


def _plain(value: Any) -> Any:
    """Script writes options as `T.bool(True)` or as lists. Hold them as Python values and tuples."""
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value)
    if hasattr(value, "dtype") and hasattr(value, "value"):
        return bool(value.value) if value.dtype == "bool" else value.value
    return value
