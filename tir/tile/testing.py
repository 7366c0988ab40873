"""Helpers for tests that pytest runs."""

import importlib
import importlib.util
import operator
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tir.runtime import driver
from tir.tile.tensors import torch_assert_close as torch_assert_close

Decorator = Callable[[Any], Any]


def set_random_seed(seed: int = 42) -> None:
    """Seed Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").manual_seed(seed)


def main() -> None:
    """Run the tests of the file that calls this."""
    sys.exit(importlib.import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def _only_if(is_met: object, need: str) -> Decorator:
    return lambda test: test if is_met else importlib.import_module("pytest").mark.skip(reason=f"needs {need}")(test)


def requires_cuda(test: Any) -> Any:
    return _only_if(driver.device_count(), "a GPU")(test)


def requires_package(*names: str) -> Decorator:
    return _only_if(all(map(importlib.util.find_spec, names)), ", ".join(names))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Decorator:
    present = driver.device_count() and divmod(driver.capability(driver.current_device()), 10)
    is_met = present and getattr(operator, mode)(present, (major_version, minor_version))
    return _only_if(is_met, f"a GPU of compute capability {mode} {major_version}.{minor_version}")


def _comparing(mode: str) -> Callable[..., Decorator]:
    return lambda major_version, minor_version=0: requires_cuda_compute_version(major_version, minor_version, mode)


requires_cuda_compute_version_eq = _comparing("eq")
requires_cuda_compute_version_ge = _comparing("ge")
requires_cuda_compute_version_gt = _comparing("gt")
requires_cuda_compute_version_le = _comparing("le")
requires_cuda_compute_version_lt = _comparing("lt")
