"""Defining and running a fusion in one step."""

import numpy as np

from tests.support import needs_gpu
from tir.fusion import FusionDefinition

HOST_TARGETS = ["llvm", "cuda-sim"]
TARGETS = [*HOST_TARGETS, "cuda"]


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def define(function, *arrays):
    """The fusion of `function(fd.ops, *tensors)`, which gives a tensor or several."""
    with FusionDefinition() as fd:
        results = function(fd.ops, *[fd.from_pytorch(each) for each in arrays])
        for result in results if isinstance(results, list | tuple) else [results]:
            fd.add_output(result)
    return fd


def execute(fd, inputs, target="llvm"):
    """NumPy arrays in and out, on any target."""
    if target != "cuda":
        return fd.execute(inputs, target=target)
    cupy = needs_gpu()
    moved = [each if is_cpu else cupy.asarray(each) for each, is_cpu in zip(inputs, _stay_behind(fd), strict=True)]
    return [cupy.asnumpy(each) for each in fd.execute(moved)]


def run(function, *arrays, target="llvm"):
    return execute(define(function, *arrays), list(arrays), target)


def schedulers(fd):
    return [segment.scheduler for segment in fd.last_segments()]


def assert_close(results, expected, tolerance=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == np.shape(wanted)
        np.testing.assert_allclose(result.astype("float64"), wanted, rtol=tolerance, atol=tolerance)


def counted(monkeypatch, module, name):
    """A list that gains the arguments of each call of this function."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def _stay_behind(fd):
    return [node.op == "scalar" or node.detail.is_cpu for node in fd._recorder.graph.inputs]
