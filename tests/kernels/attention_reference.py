"""Attention and its gradient in float64."""

import numpy as np

from tests.support import numpy_type


def operands(dtype, batches, heads, key_heads, queries, keys, size, value_size=None):
    rng = np.random.default_rng([queries, keys])
    shapes = [(heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)]
    return [rng.standard_normal((batches, *shape), "float32").astype(numpy_type(dtype)) for shape in shapes]


def window_bias(queries, keys, before=None, after=None, from_end=False):
    distance = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * from_end
    is_visible = (distance >= -(np.inf if before is None else before)) & (
        distance <= (np.inf if after is None else after)
    )
    return np.where(is_visible, 0, -np.inf)


def reference(q, k, v, scale, bias=0.0, softcap=None, sinks=None, kept=1.0, grad_out=None):
    """The output and the log-sum-exp, and with `grad_out` the gradients of q, k, v and the sinks."""
    group = q.shape[1] // k.shape[1]
    q, (k, v) = q.astype("float64"), (np.repeat(each.astype("float64"), group, axis=1) for each in (k, v))
    scores = q @ k.swapaxes(2, 3) * scale
    slope = 1 - np.tanh(scores / softcap) ** 2 if softcap else 1
    logits = (np.tanh(scores / softcap) * softcap if softcap else scores) + bias
    sink = -np.inf if sinks is None else sinks.astype("float64")[:, None]
    log_sum = np.logaddexp(np.logaddexp.reduce(logits, axis=3, initial=-np.inf), sink)
    shift = np.where(log_sum == -np.inf, 0, log_sum)
    weights = np.exp(logits - shift[..., None])
    out = weights * kept @ v
    if grad_out is None:
        return [out, log_sum]
    grad_out = grad_out.astype("float64")
    delta = (out * grad_out).sum(3)
    grad_scores = weights * (grad_out @ v.swapaxes(2, 3) * kept - delta[..., None]) * slope * scale
    shared = grad_scores.swapaxes(2, 3) @ q, (weights * kept).swapaxes(2, 3) @ grad_out
    summed = [each.reshape(len(q), q.shape[1] // group, group, *each.shape[2:]).sum(2) for each in shared]
    return [out, log_sum, grad_scores @ k, *summed, -(np.exp(sink - shift) * delta).sum((0, 2))]


def assert_matches(results, expected):
    """The output, the log-sum-exp and any gradients, each within a few roundings of its largest element."""
    unit = 2e-3 if results[0].dtype == "float16" else 1.5e-2
    for position, (result, wanted) in enumerate(zip(results, expected, strict=False)):
        tolerance = 2e-4 if position == 1 else unit * max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(
            result.astype("float64"), wanted, atol=tolerance, rtol=1e-5, err_msg=f"result {position}"
        )
