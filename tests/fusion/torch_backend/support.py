"""Comparing a compiled function with eager."""

import pytest

torch = pytest.importorskip("torch")


def compiled(function, dynamic=False, **options):
    """The compiled function, and its report."""
    from tir.fusion.torch_backend import Report, backend

    report = Report()
    return torch.compile(function, backend=backend, dynamic=dynamic, options={"report": report, **options}), report


def assert_same(ours, theirs, tolerance=1e-4):
    """In values, types and strides."""
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    for a, b in zip(*(each if isinstance(each, list | tuple) else [each] for each in (ours, theirs)), strict=True):
        assert all(size == 1 or x == y for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def check(function, *args, tolerance=1e-4, **options):
    """Gives the report."""
    ours, report = compiled(function, **options)
    with torch.no_grad():
        assert_same(ours(*args), function(*args), tolerance)
    return report


def check_training(model, *args, run=None, tolerance=1e-4, **options):
    """Compares the result, and the gradients of the parameters and the inputs. Gives the report."""
    ours, report = compiled(run or model, **options)
    leaves = [*model.parameters(), *(arg for arg in args if arg.requires_grad)]
    result, expected = ours(*args), (run or model)(*args)
    assert_same(result, expected, tolerance)
    seed = torch.randn_like(expected)
    gradients = [torch.autograd.grad(each, leaves, seed) for each in (result, expected)]
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    return report


def schedulers(report):
    return [each.scheduler for fusion in report.fusions for each in fusion.last_segments() if each.func]
