"""Complex values, against NumPy."""

import pickle

import numpy as np
import pytest

from tests.fusion.support import TARGETS, define, execute, normal, run
from tir.fusion import DataType, FusionDefinition
from tir.fusion.errors import FusionError

FUNCTIONS = {
    **{name: getattr(np, name) for name in "abs sqrt exp exp2 expm1 log log2 log10 sin cos tan sinh cosh tanh".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh".split()},
    "reciprocal": lambda z: 1 / z,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "log1p": lambda z: np.log(complex(1, -0.0) + z),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
}


def numbers(*shape, dtype="complex64"):
    return (normal(*shape) + 1j * normal(*shape, seed=1)).astype(dtype)


def test_each_function_on_both_sides_of_its_branch_cuts():
    on_axes = [
        complex(*pair) for size in (-2.0, 0.5, 3.0) for zero in (0.0, -0.0) for pair in ((size, zero), (zero, size))
    ]
    z = np.concatenate([numbers(20, dtype="complex128") * 3, on_axes])
    results = run(lambda ops, z: [getattr(ops, name)(z) for name in FUNCTIONS], z)
    for (name, function), result in zip(FUNCTIONS.items(), results, strict=True):
        np.testing.assert_allclose(result, function(z), rtol=1e-12, strict=True, err_msg=name)


def test_large_and_zero_operands_give_no_nan():
    def function(ops, z):
        return z / (z + 1), ops.abs(z), ops.sqrt(z), ops.tanh(ops.cast(ops.real(z), DataType.ComplexFloat)), z**1.0

    z = np.array([3e37 - 4e37j, 0], "complex64")
    for result, expected in zip(run(function, z), [[1, 0], [5e37, 0], np.sqrt(z), [1, 0], z], strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("target", TARGETS)
def test_sums_and_moves_of_strided_operands_that_mix_with_reals(target):
    def function(ops, z, x):
        padded = ops.pad(ops.permute(z, [1, 0]), [0, 1], 2j)
        return ops.sum(z * x + 1j, [1]), ops.sum(z), padded, ops.where(z == z * x, x, z), ops.imag(z)

    z, x = numbers(5, 6)[:, ::2].T, np.array([1, 2, 0, 1, 4], "float32")
    padded = np.pad(z.T, [(0, 0), (0, 1)], constant_values=2j)
    expected = (z * x + 1j).sum(1), z.sum(), padded, np.where(x == 1, x, z), z.imag
    for result, wanted in zip(run(function, z, x, target=target), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, strict=True)


def test_a_complex_scalar_is_an_input_and_a_complex_input_is_written():
    with FusionDefinition() as fd:
        scale = fd.define_scalar(DataType.ComplexDouble)
        z = fd.define_tensor([-1], dtype=DataType.ComplexFloat)
        fd.add_output(product := z * scale + complex(0, -1), alias_input=z)
        fd.add_output(product)
    given = numbers(4)
    expected = given * 2j - 1j
    assert pickle.loads(pickle.dumps(fd)).execute([2j, given])[0] is given
    np.testing.assert_allclose(given, expected, rtol=1e-6)


def test_torch_tensors_may_be_conjugated_and_promote_as_in_torch():
    torch = pytest.importorskip("torch")
    z, x = torch.from_numpy(numbers(3, 3)), torch.ones(3, dtype=torch.float64)
    fd = define(lambda ops, z, x: (z + x, ops.matmul(z, z), ops.cast(z, DataType.Half)), z, x)
    z = z.conj()
    torch.testing.assert_close(fd.execute([z, x]), [z + x, z @ z, z.real.half()])


@pytest.mark.parametrize(
    "function",
    [lambda ops, z: z < z, lambda ops, z: ops.prod(z), lambda ops, z: ops.var(z, [0]), lambda ops, z: ops.erf(z)],
)
def test_an_op_without_a_complex_form_is_refused_at_its_line(function):
    with pytest.raises(FusionError, match="(lt|prod|var|erf): it does not take complex operands\n.*lambda"):
        define(function, numbers(3))


def test_a_real_array_is_refused_for_a_complex_input():
    with pytest.raises(
        FusionError, match="input 0 must be a tensor of dtype ComplexFloat, but got an array of float32"
    ):
        execute(define(lambda ops, z: -z, numbers(3)), [normal(3)])
