"""Convolutions and their gradients, against torch in float64."""

import numpy as np
import pytest

import tir
from tests.fusion.support import TARGETS, assert_close, define, execute, run, schedulers
from tests.tile.programs import integers

torch = pytest.importorskip("torch")


def reference(x, w, bias, stride=1, padding=0, dilation=1, groups=1):
    """The result, a gradient of it, and the gradients of the input and the weight."""
    x, w = (torch.tensor(each.astype("float64"), requires_grad=True) for each in (x, w))
    convolve = getattr(torch, f"conv{x.ndim - 2}d")
    result = convolve(x, w, torch.tensor(bias.astype("float64")), stride, padding, dilation, groups)
    seed = integers(*result.shape, dtype="float64")
    gradients = torch.autograd.grad(result, (x, w), torch.tensor(seed))
    return result.detach().numpy(), seed, *(each.numpy() for each in gradients)


def both_ways(options):
    def program(ops, x, w, bias, seed):
        return [ops.convolution(x, w, bias, **options), *ops.convolution_backward(seed, x, w, **options)]

    return program


@pytest.mark.parametrize(
    ("image", "filters", "options"),
    [
        ((2, 3, 7, 6), (4, 3, 3, 2), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}),
        ((2, 4, 11), (6, 2, 3), {"stride": 3, "padding": 4, "dilation": 2, "groups": 2}),
        ((1, 3, 6, 5), (3, 1, 3, 3), {"padding": 1, "groups": 3}),
        ((1, 2, 8, 7), (2, 2, 3, 4), {"stride": 2, "padding": 1}),
        ((2, 3, 6, 7), (2, 3, 1, 1), {"stride": 2}),
        ((1, 1, 4, 3, 5), (1, 1, 2, 3, 2), {"stride": 2}),
        ((0, 2, 5), (3, 2, 2), {}),
    ],
    ids=["uneven", "grouped", "depthwise", "phases", "pointwise", "3-d", "empty"],
)
def test_each_geometry(image, filters, options):
    x, w, bias = (integers(*shape, dtype="float32") for shape in (image, filters, filters[:1]))
    result, seed, *gradients = reference(x, w, bias, **options)
    assert_close(run(both_ways(options), x, w, bias, seed.astype("float32")), [result, *gradients], 0)


def with_channels_last(program, *arrays):
    """A fusion and its inputs. It permutes them itself, since a copy to a GPU would not keep their strides."""

    def permuted(ops, *tensors):
        return program(ops, *(ops.permute(each, [0, 3, 1, 2]) if each.ndim == 4 else each for each in tensors))

    inputs = [np.ascontiguousarray(np.moveaxis(each, 1, -1)) if each.ndim == 4 else each for each in arrays]
    return define(permuted, *inputs), inputs


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("stride", [1, 2])
def test_half_floats_go_to_the_tensor_cores_with_no_copy_of_the_image(target, stride):
    x, w, bias = integers(2, 16, 6, 5), integers(24, 16, 3, 3), integers(24)
    options = {"stride": stride, "padding": 1}
    result, seed, *gradients = reference(x, w, bias, **options)
    fd, inputs = with_channels_last(both_ways(options), x, w, bias, seed.astype("float16"))
    assert_close(execute(fd, inputs, target), [result, *gradients], 0)
    fd, inputs = with_channels_last(lambda ops, x, w: ops.relu(ops.convolution(x, w, **options)), x, w)
    execute(fd, inputs, target)
    assert [each for each in schedulers(fd) if each != "alias"] == ["matmul"]
    assert "mma" in fd.last_cuda_code()


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(("side", "stride", "has_channels_last"), [(7, 1, True), (3, 2, True), (3, 2, False)])
def test_depthwise_in_tiles_of_registers(target, side, stride, has_channels_last):
    x, w, bias = integers(2, 4, 11, 9), integers(4, 1, side, side), integers(4)
    program = both_ways(options := {"stride": stride, "padding": side // 2, "groups": 4})
    result, seed, *gradients = reference(x, w, bias, **options)
    inputs = [x, w, bias, seed.astype("float16")]
    fd, inputs = with_channels_last(program, *inputs) if has_channels_last else (define(program, *inputs), inputs)
    assert_close(execute(fd, inputs, target), [result, *gradients], 0)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_pointwise_convolution_reads_an_image_with_its_channels_first_as_it_lies(target):
    x, w = integers(2, 16, 4, 6), integers(24, 16, 1, 1)
    fd = define(lambda ops, x, w: ops.convolution(x, w), x, w)
    assert_close(execute(fd, [x, w], target), [reference(x, w, np.zeros(24))[0]], 0)
    assert [each for each in schedulers(fd) if each != "alias"] == ["matmul"]


@pytest.mark.parametrize(
    ("filters", "options", "message"),
    [
        ((2, 4, 6), {}, "no window fits"),
        ((2, 3, 2), {}, "must have the same size, but have 4 and 3"),
        ((2, 4, 2), {"stride": 0}, "the stride must be an integer from 1 up"),
        ((2, 4, 2), {"groups": 3}, "cannot be reshaped"),
        ((2, 4), {}, "the weight must have 3 axes"),
    ],
)
def test_what_does_not_fit_is_refused(filters, options, message):
    with pytest.raises(tir.TirError, match=message):
        run(lambda ops, x, w: ops.convolution(x, w, **options), integers(1, 4, 5), integers(*filters))
