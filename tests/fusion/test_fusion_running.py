"""Definitions, inputs, outputs, segments, caches and errors."""

import cProfile
import functools
import pstats
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tir
from tests.fusion.support import TARGETS, assert_close, define, execute, normal, run, schedulers
from tests.support import needs_gpu
from tir.fusion import DataType, FusionDefinition, compute_contiguity
from tir.fusion.arrays import TensorMeta, choose_placement
from tir.fusion.ops import OPS
from tir.transforms import PassContext

ROOT = Path(__file__).parents[2]


@pytest.fixture
def fusions(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "path", [str(ROOT / "scripts/bench"), *sys.path])
    return __import__("fusions")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_benchmark_is_one_right_segment(fusions, device):
    if device == "cuda":
        needs_gpu()
    named = {}
    for name, case in {case.workload: case for case in fusions.MEMORY_BOUND + fusions.OF_MODELS}.items():
        case = case._replace(sizes=(40, 48, 16)[: len(case.sizes)])
        inputs = fusions.inputs_of(case, device)
        fd = fusions.fusion_of(case, inputs)
        fusions.check_results(case, inputs, fd.execute(inputs))
        (named[name],) = set(schedulers(fd)) - {"alias"}
        assert len(fd.last_segments()) <= 2
    assert named["layer_norm_backward"] == "inner_outer_persistent" and named["cross_entropy"] == "inner_persistent"
    assert (named["rotary"], named["transpose"], named["gemv"]) == ("pointwise", "transpose", "reduction")


def test_ten_times_the_ops_are_not_much_more_than_ten_times_the_work_to_segment(fusions):
    def calls(count):
        with cProfile.Profile() as profile:
            fusions.segmenting_time(count)
        return pstats.Stats(profile).total_calls

    assert calls(3000) < 12 * calls(300)


def test_the_printed_program_rebuilds_the_definition():
    with FusionDefinition() as fd:
        x, scale, shape = fd.from_pytorch(normal(4, 6)), fd.define_scalar(), fd.define_vector(2)
        _, mean = fd.ops.var_mean(fd.ops.reshape(x, shape), [1], keepdim=True)
        fd.add_output(fd.ops.maximum(mean * scale, float("-inf")) + x.shape()[0], [0, 1])
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(str(fd), names)
    with FusionDefinition() as again:
        names[re.search(r"def (\w+)", str(fd))[1]](again)
    assert str(again) == str(fd)
    for shape in ([3, 8], (-1, 2)):
        expected = normal(4, 6).reshape(shape).mean(1, keepdims=True) * 0.5 + 4
        assert_close(again.execute([normal(4, 6), 0.5, shape]), [expected])


def test_a_subclass_is_defined_by_its_first_run():
    class Doubled(FusionDefinition):
        def definition(self):
            self.add_output(self.define_tensor([-1]) * 2)

    assert_close(Doubled().execute([normal(5)]), [normal(5) * 2])
    with pytest.raises(NotImplementedError, match="no definition"):
        FusionDefinition().execute([])


def test_new_sizes_reuse_the_kernels_and_new_alignments_do_not():
    fd = define(lambda ops, x: ops.tanh(x), normal(8))
    whole, modules = normal(5000), []
    for x in (whole[:1024], whole[:4096], whole[1:1025]):
        assert_close(fd.execute([x], target="cuda-sim"), [np.tanh(x)])
        modules.append(fd.last_segments()[0].module)
    assert modules[0] is modules[1] is not modules[2]


def test_views_share_memory_and_equal_results_do_not():
    x = normal(4, 6)
    fd = define(lambda ops, x: ops.permute(ops.reshape(ops.slice(x, [1, 2], [3, 6]), [2, 2, 2]), [2, 0, 1]), x)
    (view,) = fd.execute([x])
    assert_close([view], [x[1:3, 2:].reshape(2, 2, 2).transpose(2, 0, 1)])
    assert np.shares_memory(view, x) and schedulers(fd) == ["alias"]
    assert not np.shares_memory(*run(lambda ops, x: [-x, -x], x))


@pytest.mark.parametrize("target", ["llvm", "cuda-sim"])
def test_inputs_are_written_after_they_are_read(target):
    x, y = normal(5, 5), normal(5, 5, seed=1)
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(y)
        fd.add_output(fd.ops.permute(b, [1, 0]), alias_input=a)
        fd.add_output(total := a + fd.ops.sum(b, [0]), alias_input=b)
        fd.add_output(fd.ops.permute(a, [1, 0]))
        fd.add_output(total)
    old, written = fd.execute(inputs := [x.copy(), y.copy()], target=target)
    assert_close([old, *inputs], [x.T, y.T, x + y.sum(0)])
    assert written is inputs[1]


@pytest.mark.parametrize("target", ["llvm", "cuda-sim"])
def test_an_elementwise_update_is_one_kernel(target):
    with FusionDefinition() as fd:
        a = fd.define_tensor([-1, -1])
        fd.add_output(a * a + 1, alias_input=a)
    x = normal(6, 8)
    assert fd.execute([x[:, ::2]], target=target) == [] and schedulers(fd) == ["pointwise"]
    assert_close([x[:, ::2], x[:, 1::2]], [normal(6, 8)[:, ::2] ** 2 + 1, normal(6, 8)[:, 1::2]])


@pytest.mark.parametrize("target", TARGETS)
def test_sums_along_and_across_rows_share_a_segment(target):
    x = normal(12, 16)
    fd = define(lambda ops, x: [ops.sum(x, [0]), x - ops.sum(x, [1], True)], x)
    assert_close(execute(fd, [x], target), [x.sum(0), x - x.sum(1, keepdims=True)])
    assert schedulers(fd) == ["inner_outer_persistent"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torch_tensors_keep_their_library_device_and_memory_order(device):
    torch = pytest.importorskip("torch")
    if device == "cuda":
        needs_gpu()
    x = torch.nn.Parameter(torch.randn(3, 4, 5, device=device, dtype=torch.bfloat16)).permute(2, 0, 1)
    scale = torch.tensor(1.5, dtype=torch.bfloat16)
    fd = define(lambda ops, x, s: [x * s, ops.slice(x, [1, 0, 0], [4, 3, 4]), ops.iota(3), s], x, scale)
    for _ in range(2):
        results = fd.execute([x, scale])
        torch.testing.assert_close(results, [x.float() * 1.5, x[1:4], torch.arange(3, device=device), scale])
        assert results[0].stride() == x.stride() and not results[1].requires_grad


def test_on_a_gpu_a_fusion_follows_the_stream_and_the_generator_of_torch():
    needs_gpu()
    torch = pytest.importorskip("torch")
    fd = define(lambda ops: ops.uniform(0, 1, [100]))
    torch.manual_seed(3)
    with torch.cuda.stream(torch.cuda.Stream()):
        for offset in range(3):
            given = define(lambda ops: ops.uniform(0, 1, [100], rng_seed=3, rng_offset=offset))
            assert torch.equal(fd.execute([])[0], given.execute([], device="cuda:0")[0])


def test_cupy_outputs_and_views_are_cupy_arrays():
    cupy = needs_gpu()
    x = cupy.asarray(normal(4, 6)).T
    result, view = define(lambda ops, x: [x + 1, ops.slice(x, [1, 1], [5, 3])], x).execute([x])
    assert_close([result.get(), view.get()], [normal(4, 6).T + 1, normal(4, 6).T[1:5, 1:3]])
    assert result.strides == x.strides and view.data.ptr == x[1:, 1:].data.ptr


def test_a_computed_cpu_scalar_is_refused_by_its_position():
    with pytest.raises(tir.TirError, match="output 1 is computed from CPU scalars"):
        define(lambda ops, s, x: [x + s, ops.broadcast(ops.exp(s), [True])], normal(), normal(3))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda ops, x: ops.sum(x, [2]), "sum: 2 is not an axis of a 2-d tensor"),
        (lambda ops, x: ops.reshape(x, [5, -1]), r"reshape: the shape \[3, 4\] cannot be reshaped to \[5, -1\]"),
        (lambda ops, x: x + ops.permute(x, [1, 0]), r"add: the shapes \[3, 4\] and \[4, 3\] do not broadcast"),
        (lambda ops, x: ops.matmul(x, x), "matmul: two axes of the operands must have the same size"),
        (lambda ops, x: ops.where(x, x, x), "where: the condition must be Bool"),
        (lambda ops, x: ops.cast(x, DataType.Null), "cast: tir cannot compute with DataType.Null"),
        (lambda ops, x: ops.squeeze(x, [0]), "squeeze: axis 0 has size 3"),
        (lambda ops, x: ops.sum(x, [0], DataType.Double), "sum: keepdim must be True or False"),
        (lambda ops, x: ops.expand(x, [2**62, 3, 4]), "expand: the shape .* is too large for any array"),
        (lambda ops, x: ops.stride_order(x, np.arange(2)), "stride_order: stride_order must be a list"),
        (lambda ops, x: x * x.fd.define_scalar(10**400, DataType.Double), "define_scalar: the integer is too large"),
        (
            lambda ops, x: x.fd.from_pytorch(np.ones(2, "uint16")),
            "from_pytorch: a fusion does not support the dtype uint16",
        ),
        (lambda ops, x: ops.exp(x, x), "exp: too many positional arguments"),
        (lambda ops, x: ops.exp(np.ones(3)), "exp: expected a Tensor, a Scalar or a number"),
    ],
)
def test_a_bad_definition_names_the_op_and_shows_the_line(function, message):
    with pytest.raises(tir.TirError, match=message) as caught:
        run(function, normal(3, 4))
    assert "test_fusion_running.py" in str(caught.value)


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        ([normal(3)], {}, "takes 2 inputs, but got 1"),
        ([2.0, 2], {}, "input 0 must be a tensor of dtype Float"),
        ([normal(3, dtype="float16"), 2], {}, "input 0 .* but got an array of float16"),
        ([normal(3), 2.5], {}, "input 1 must be a scalar of dtype Int"),
        ([normal(3), normal(3)], {}, "input 1 must be"),
        ([normal(3), 2], {"target": "cuda"}, "cannot run on the CPU"),
        ([normal(3), 2], {"device": "tpu"}, "is not a device"),
    ],
)
def test_a_bad_input_is_named(inputs, options, message):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * fd.define_scalar(DataType.Int))
    with pytest.raises(tir.TirError, match=message):
        fd.execute(inputs, **options)


def test_contiguity_skips_the_axes_that_have_no_storage():
    assert compute_contiguity([5, 1, 3, 7, 4], [16, 99, 4, 0, 1]) == [False, None, True, None, True]


def test_the_manual_lists_every_op():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/fusion.md").read_text(encoding="utf-8"))
    assert sorted(set(OPS) - set(listed)) == []


def test_an_update_that_gathers_several_parts_does_not_race_with_a_transposed_read():
    x = normal(3, 3)
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(x)
        fd.add_output(fd.ops.lerp(fd.ops.segment_set(b + 1), b * 3, fd.ops.permute(a, [1, 0]) * 2) + 1, alias_input=a)
    fd.execute(inputs := [x.copy(), x])
    assert_close(inputs[:1], [x + 1 + (2 * x - 1) * 2 * x.T + 1])


def test_an_input_that_shares_memory_with_a_written_one_keeps_its_old_values():
    x = normal(4, 4)
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(x)
        fd.add_output(a + fd.ops.permute(b, [1, 0]), alias_input=a)
    for view in (np.copy, np.asarray, np.transpose, np.flipud):
        written = x.copy()
        fd.execute([written, view(written)])
        assert_close([written], [x + view(x).T])


def test_an_axis_whose_contiguity_is_none_stretches():
    with FusionDefinition() as fd:
        column = fd.define_tensor([-1, -1], contiguity=[None, True], stride_order=[0, 1])
        fd.add_output(column + fd.define_tensor([-1, -1]))
    assert_close(fd.execute([normal(3, 1), normal(3, 4)]), [normal(3, 1) + normal(3, 4)])
    with pytest.raises(tir.TirError, match="do not broadcast"):
        fd.execute([normal(1, 4), normal(3, 4)])


def test_strides_of_part_of_an_element_are_refused():
    with pytest.raises(tir.TirError, match="whole elements"):
        run(lambda ops, x: ops.slice(x, [1], [3]), np.zeros(3, "float32,int16")["f0"])


def test_slices_that_are_joined_in_their_order_cancel():
    def rejoined(ops, x, cuts):
        y = x - ops.sum(x, [1], keepdim=True)
        y = ops.cat([ops.slice(y, [0, start], [4, end]) for start, end in cuts], 1)
        return y * ops.sum(y * y, [1], keepdim=True)

    x = normal(4, 6)
    for cuts, count in ([(0, 1), (1, 4), (4, 6)], 1), ([(1, 3), (3, 5)], 2), ([(3, 6), (0, 3)], 2):
        fd = define(functools.partial(rejoined, cuts=cuts), x)
        y = np.hstack([(x - x.sum(1, keepdims=True))[:, start:end] for start, end in cuts])
        assert_close(fd.execute([x]), [y * (y * y).sum(1, keepdims=True)], 1e-4)
        assert len(fd.last_segments()) == count


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("groups", [[2, 3, -1], [2, 3, 2, 16]])
def test_a_group_norm_and_the_work_after_it_are_one_kernel(target, groups):
    def group_norm(ops, x, weight):
        grouped = ops.reshape(x, groups)
        variance, mean = ops.var_mean(grouped, range(2, len(groups)), 0, keepdim=True)
        normalised = ops.reshape((grouped - mean) * ops.rsqrt(variance), x.shape())
        scaled = normalised * ops.broadcast_in_dim(weight, x.shape(), [1]) + x
        return ops.relu(scaled), ops.permute(scaled, [0, 2, 3, 1])

    x, weight = normal(2, 6, 4, 4), normal(6)
    fd, rows = define(group_norm, x, weight), x.reshape(6, -1)
    scaled = ((rows - rows.mean(1)[:, None]) / rows.std(1)[:, None]).reshape(x.shape) * weight[:, None, None] + x
    assert_close(execute(fd, [x, weight], target), [np.maximum(scaled, 0), scaled.transpose(0, 2, 3, 1)])
    assert schedulers(fd) == ["inner_persistent", "alias"]
    assert fd.last_cuda_code().count("__global__") == (target != "llvm")


def test_a_written_result_keeps_its_own_shape_as_an_output():
    with FusionDefinition() as fd:
        total, x = fd.define_tensor([-1]), fd.define_tensor([-1, -1])
        fd.add_output(column := fd.ops.sum(x, [1], keepdim=True), alias_input=total)
        fd.add_output(column)
    results, expected = fd.execute(inputs := [normal(3), normal(3, 4)]), normal(3, 4).sum(1)
    assert_close([inputs[0], *results], [expected, expected[:, None]])


def test_a_pass_context_shares_no_kernels_with_other_runs():
    def module():
        fd = define(lambda ops, x: x * 0.375, normal(7))
        fd.execute([normal(7)])
        return fd.last_segments()[0].module

    with PassContext(disabled_pass=["VectorizeLoop"]):
        inside = module()
        assert module() is inside
    assert module() is module() is not inside


def test_equal_definitions_show_their_own_lines():
    first = define(lambda ops, x: ops.reshape(x, [5]), normal(3))
    second = define(lambda ops, y: ops.reshape(y, [5]), normal(3))
    for fd, line in ((first, "first = "), (second, "second = ")):
        with pytest.raises(tir.TirError, match=line):
            fd.execute([normal(3)])


def test_a_warm_call_names_a_bad_input_as_the_first_would():
    torch = pytest.importorskip("torch")
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * fd.define_scalar(DataType.Int32))
    fd.execute([freed := torch.ones(1), 2])
    freed.untyped_storage().resize_(0)
    for inputs, message in (
        ([torch.ones(1), 2**40], "input 1 must be a scalar of dtype Int32"),
        ([torch.ones(1, device="meta"), 2], "input 0 must be on the CPU or"),
        ([torch._neg_view(torch.ones(1)), 2], "input 0 cannot be read in place: it is a negated view"),
        ([freed, 2], "input 0 cannot be read in place: it has no memory"),
        ([np.ma.array([1], "float32", mask=[1]), 2], "input 0 cannot be read in place: it has a mask"),
    ):
        with pytest.raises(tir.TirError, match=message):
            fd.execute(inputs)
    with pytest.raises(tir.TirError, match="input 0 cannot be read in place"):
        torch.vmap(lambda row: fd.execute([row, 2]))(torch.ones(2, 3))


def test_a_fusion_is_built_for_the_gpu_that_its_inputs_are_on(monkeypatch):
    monkeypatch.setattr("tir.runtime.driver.capability", [90, 86].__getitem__)
    arrays = {0: TensorMeta("cupy", "float32", (4,), (1,), 1, 0)}
    archs = [
        choose_placement(arrays, [], None, each).target.options["arch"] for each in (None, "cuda", "cuda -arch=sm_80")
    ]
    assert archs == ["sm_86", "sm_86", "sm_80"]


def test_a_misaligned_input_is_read_from_a_copy():
    x = np.frombuffer(b"\0\0" + normal(9).tobytes(), "float32", offset=2)
    for _ in range(2):
        assert_close(run(lambda ops, x: x * 2, x), [normal(9) * 2])


def test_autograd_notices_that_a_saved_tensor_was_written():
    torch = pytest.importorskip("torch")
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x + 1, alias_input=x)
    saved = torch.ones(3)
    for _ in range(2):
        loss = (torch.ones(3, requires_grad=True) * saved).sum()
        fd.execute([saved])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("place", [{"device": "cpu"}, {"target": "llvm"}, {"target": "cuda-sim"}])
def test_a_fusion_for_the_host_does_not_start_cuda(monkeypatch, place):
    monkeypatch.setattr("tir.runtime.driver._library", lambda: pytest.fail("the driver was loaded"))
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(3))
    assert fd.execute([], **place)[0].tolist() == [0, 1, 2]


def test_no_input_is_written_unless_all_can_be():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(b, alias_input=a)
        fd.add_output(a, alias_input=b)
        fd.add_output(b)
    x, y, frozen = normal(3, 2), normal(3, 2, seed=1), normal(3, 2)
    assert fd.execute([x, y])[0] is y
    frozen.flags.writeable = False
    windows = np.lib.stride_tricks.sliding_window_view(normal(4), 2, writeable=True)
    for bad, message in ((frozen, "input 1 is read-only"), (windows, "input 1 is expanded or overlaps itself")):
        with pytest.raises(tir.TirError, match=message):
            fd.execute([x, bad])
    assert_close([x, y], [normal(3, 2, seed=1), normal(3, 2)])


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(("shape", "seam"), [((3, 512, 128), 64), ((2, 2, 520, 128), 21), ((5, 7, 24), 8)], ids=str)
def test_a_rotation_reads_one_side_of_its_seam(target, shape, seam):
    def rotated(ops, x, table):
        *outer, width = x.shape()
        starts = [0] * len(outer)
        low, high = ops.slice(x, [*starts, 0], [*outer, seam]), ops.slice(x, [*starts, seam], [*outer, width])
        return ops.cast(x + ops.cat([-high, low], dim=-1) * table, DataType.Half)

    x, table = normal(*shape, dtype="float16"), normal(*shape[-2:], dtype="float16")
    fd = define(rotated, x, table)
    wide = x.astype("float32")
    expected = wide + np.concatenate([-wide[..., seam:], wide[..., :seam]], axis=-1) * table
    assert_close(execute(fd, [x, table], target), [expected], 1e-3)
    assert schedulers(fd) == ["pointwise"]


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_a_product_of_few_rows_is_right_as_their_number_changes(target):
    w = normal(136, 512)
    fd = define(lambda ops, x, w: ops.linear(x, w), w, w)
    for x in (normal(height, 512) for height in (3, 2, 6, 3, 17)):
        assert_close(execute(fd, [x, w], target), [x @ w.T], 1e-3)


def test_products_of_nearly_one_size_share_a_kernel():
    w = normal(72, 64, dtype="float16")
    fd, modules = define(lambda ops, x, w: ops.linear(x, w), w, w), []
    for x in (normal(height, 64, dtype="float16") for height in (200, 216, 24)):
        assert_close(fd.execute([x, w], target="cuda-sim"), [x.astype("float32") @ w.T.astype("float32")], 1e-2)
        modules.append(fd.last_segments()[0].module)
    assert modules[0] is modules[1] is not modules[2]


def scaled_sum():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=DataType.Float)
        negated = fd.ops.neg(x)
        fd.add_output(fd.ops.sum(fd.ops.mul(negated, fd.define_scalar(DataType.Float)), [1]))
    return fd


def test_an_id_gives_the_definition_again_after_the_first_is_gone():
    number, x = scaled_sum().id(), normal(3, 5)
    assert number == scaled_sum().id()
    assert_close(FusionDefinition(number).execute([x, 2.0])[0], -2 * x.sum(1))
    with pytest.raises(tir.TirError, match=f"no fusion of this process has the id {number + 1}"):
        FusionDefinition(number + 1)


def test_inputs_and_outputs_are_numbered_as_they_print():
    fd = scaled_sum()
    assert (fd.inputs(), fd.outputs(), fd.extents()) == ([0, 2], [4], [-1, -2])
    assert "S2 = fd.define_scalar" in repr(fd) and "fd.add_output(T4)" in repr(fd)


def test_debug_output_is_of_the_last_run_and_only_on_request():
    fd, inputs = scaled_sum(), [normal(3, 5), 2.0]
    fd.execute(inputs, capture_debug_output=True)
    assert fd.debug_output().startswith("# reduction\n") and "@T.prim_func" in fd.debug_output()
    fd.execute(inputs)
    assert fd.debug_output() is None
