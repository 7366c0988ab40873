"""Small helpers for host code: sizes, the GPU's facts, the cache and logging."""

import logging
import os
import tempfile
from typing import Any

from tir.ir import Target
from tir.ir.target import capability_of, gpu_of
from tir.runtime import driver
from tir.runtime.cache import open_cache
from tir.transforms.targets import resolve_target

_CACHE_VARIABLE = "TIR_CACHE_DIR"
_before_disabling: list[str | None] = []


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(int(x) - 1, 0).bit_length()


def set_log_level(level: int | str) -> None:
    """Set the level of the logger "tir"."""
    logging.getLogger("tir").setLevel(level.upper() if isinstance(level, str) else level)


def disable_cache() -> None:
    """Turn the disk cache off, for this process and those that it starts."""
    if not _before_disabling:
        _before_disabling.append(os.environ.get(_CACHE_VARIABLE))
    os.environ[_CACHE_VARIABLE] = "off"


def enable_cache() -> None:
    """Undo `disable_cache`."""
    if _before_disabling:
        os.environ.pop(_CACHE_VARIABLE, None)
        if (folder := _before_disabling.pop()) is not None:
            os.environ[_CACHE_VARIABLE] = folder


def cache_folder() -> str:
    """A folder for a program's own files, which it may also empty."""
    cache = open_cache()
    usual = f"{cache.folder}-tile" if cache else os.path.join(tempfile.gettempdir(), f"tir-tile-{os.geteuid()}")
    return os.environ.get("TILELANG_CACHE_DIR", usual)


def _cuda_target(target: Any) -> Target:
    return resolve_target("cuda" if target in (None, "auto") else target)


def get_target_compute_version(target: Any = None) -> str:
    """Such as "9.0": that of the target, or else of the GPU that "cuda" builds for."""
    return "{}.{}".format(*divmod(capability_of(_cuda_target(target).options["arch"]), 10))


def parse_compute_version(version: str) -> tuple[int, int]:
    major, minor = version.split(".")
    return int(major), int(minor)


def get_num_sms(device_id: int = 0) -> int:
    """The multiprocessors of a GPU, or without one those of a typical card of the kind that "cuda" builds for."""
    if driver.device_count():
        return driver.multiprocessor_count(device_id)
    return gpu_of(_cuda_target(None)).multiprocessors


def get_max_dynamic_shared_size_bytes(device_id: int = 0) -> int:
    """What a block may have on the kind of GPU that "cuda" builds for."""
    return gpu_of(_cuda_target(None)).max_shared_bytes
