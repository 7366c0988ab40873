"""The meaning of single ops, what stays in PyTorch, and how the backend is found."""

import configparser
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fusion.torch_backend.support import assert_same, check, check_training, compiled, torch
from tir.fusion.errors import FusionError

F = torch.nn.functional
ROOT = Path(__file__).parents[3]


def test_types_combine_as_in_eager(device):
    def function(whole, half, scalar):
        return (
            *(whole + 0.5, whole / 2, whole // -3, whole % -3, whole.sum(), (whole > 0) + (whole < 0), whole.cumsum(0)),
            *(half * scalar, half == 0.1, half + whole, half.double() * 0.1, (1 - half).long(), half.bool().all()),
        )

    whole = torch.arange(-4, 4, device=device, dtype=torch.int32)
    half = torch.tensor([0.1, 0, -3, 2.5, 100, 0.3, -0.1, 7], device=device, dtype=torch.bfloat16)
    assert check(function, whole, half, torch.tensor(1.5, dtype=torch.float64), tolerance=1e-6).share == 1


def test_a_half_type_is_rounded_after_each_op(device):
    x = torch.tensor([1.0, 3.0, 5.0], device=device, dtype=torch.bfloat16)
    check(lambda x: (x + 512) - 512, x, tolerance=0)


def test_a_half_op_with_several_steps_rounds_once(device):
    def function(bias, q, scores, labels):
        scaled = torch.addmm(bias, q[0], q[0].T, beta=0.5, alpha=0.01)
        return scaled, torch.baddbmm(bias, q, q.mT, alpha=0.01), F.nll_loss(scores, labels)

    floats = [torch.randn(4), torch.randn(2, 4, 64) * 50, torch.full((300, 2), -300.0)]
    floats, labels = [each.half().to(device) for each in floats], torch.zeros(300, dtype=torch.int64, device=device)
    exact = function(*(each.double() for each in floats), labels)
    assert_same(compiled(function)[0](*floats, labels), tuple(each.half() for each in exact), 2e-3)


def test_a_product_that_the_backward_pass_recomputes_has_its_forward_value(device):
    scores = (torch.randn(4, 64, device=device) * 1e30).requires_grad_()
    check_training(torch.nn.Identity(), scores, run=lambda scores: (scores * 0.3).logsumexp(1))


def test_each_norm_of_constant_values_is_zero(device):
    def function(x):
        by_channel = F.batch_norm(x, None, None, training=True, eps=1e-12)
        return F.layer_norm(x, x.shape[1:], eps=1e-12), F.instance_norm(x, eps=1e-12), by_channel

    ours, report = compiled(function)
    assert not any(each.any() for each in ours(torch.full((3, 4, 700), 0.1, device=device)))
    assert report.share == 1


def test_batch_norm_uses_its_running_statistics_in_eval_mode(device):
    norm, x = torch.nn.BatchNorm2d(3, device=device), torch.randn(2, 3, 4, 4, device=device)
    norm(x * 2 + 1)
    assert check(norm.eval(), x).share == 1


def test_infinities_and_nans_come_out_as_in_eager(device):
    x = torch.tensor([[float("nan"), 1, -0.0], [float("inf"), -2, 4], [-float("inf"), 0, 3]], device=device)
    check(lambda x: (x.relu(), x.clamp(-1, 1), x.amax(1), x**0.5, x.softmax(1), x.nan_to_num(), x.tril()), x)


def test_results_have_eager_strides_and_aliases(device):
    def function(x):
        doubled = x * 2
        return doubled, doubled[1:].t(), x[2], x.clone(), doubled.clone(), x.contiguous(), x.sum(0).expand(3, -1)

    x = torch.randn(6, 4, device=device).t()
    ours = compiled(function)[0](x)
    assert_same(ours, function(x))
    doubled, view, row, *fresh = (each.untyped_storage().data_ptr() for each in ours)
    assert (view, row) == (doubled, x.data_ptr())
    assert len({doubled, row, *fresh}) == 6


def test_inputs_are_written_as_in_eager(device):
    def function(x, y):
        before = x.clone()
        x.mul_(2)
        y[1:3] += x[:2]
        y[0] = 7
        return before + y

    ours = [torch.randn(4, 5, device=device) for _ in range(2)]
    theirs = [each.clone() for each in ours]
    assert_same([compiled(function)[0](*ours), *ours], [function(*theirs), *theirs])


def test_an_index_out_of_range_is_an_error():
    ours, table = compiled(F.embedding)[0], torch.randn(5, 4)
    assert_same(ours(torch.tensor([4, 0]), table), table[[4, 0]])
    for index in (5, -1):
        with pytest.raises(RuntimeError, match="an index of aten.embedding.default is out of range"):
            ours(torch.tensor([0, index]), table)


def test_the_report_names_what_stays_in_pytorch_and_why(device):
    x = torch.randn(4, 6, device=device)
    report = check(lambda x: (x.sin().t().logcumsumexp(1) + 1).to(torch.uint16), x)
    assert report.share == 0.5
    assert str(report).splitlines() == [
        "tir compiled 50% of the ops",
        "inference: 2 of 4 ops in 2 fusions",
        "  in PyTorch: 1 x aten.logcumsumexp.default: tir has no rule for it",
        "  in PyTorch: 1 x aten._to_copy.default: a fusion does not support the dtype torch.uint16",
    ]


def test_the_report_divides_the_time_of_the_second_run(device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    ours, report = compiled(lambda x: x.sin().logcumsumexp(1) + 1)
    first = torch.autograd.grad(ours(x).sum(), x)
    assert report.time_share is None
    torch.testing.assert_close(torch.autograd.grad(ours(x).sum(), x), first)
    assert set(report.times) == {"tir", *(each.op for each in report.fallbacks)}
    assert report.time_share == report.times["tir"] / sum(report.times.values()) < 1
    assert f"{report.time_share:.0%} in tir" in str(report).splitlines()[-1]


def test_random_ops_draw_what_eager_draws_if_asked(device):
    from torch._inductor import config

    def function(x):
        return torch.rand_like(x + 1) * 2 + torch.randn(8, device=x.device)

    results = []
    for each in (compiled(function)[0], function):
        torch.manual_seed(1)
        with config.patch(fallback_random=True):
            results.append(each(torch.ones(8, device=device)))
    assert_same(*results)


def test_sizes_that_depend_on_the_data_stay_in_pytorch(device):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = check(lambda x: (x[x > 0] * 2).sum(), torch.randn(9, device=device))
    assert "a size depends on the data" in [each.reason for each in report.fallbacks]


def test_an_unknown_option_is_refused():
    from tir.fusion.torch_backend import backend

    # Not through Dynamo, which leaves its hook on Python's frames after a compilation that fails.
    with pytest.raises(FusionError, match="no option `traget`"):
        backend(torch.fx.symbolic_trace(lambda x: x + 1), [torch.ones(3)], options={"traget": "llvm"})


def test_the_entry_point_gives_the_backend_its_name(tmp_path):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    (info := tmp_path / "tir_compiler-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: tir-compiler\nVersion: 0\n")
    group = "torch_dynamo_backends"
    (info / "entry_points.txt").write_text(f"[{group}]{config['options.entry_points'][group]}\n")
    code = "import torch; print(torch.compile(lambda x: x * 2, backend='tir')(torch.ones(2)).tolist())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), *sys.path])}
    result = subprocess.run([sys.executable, "-c", code], env=environment, check=True, stdout=subprocess.PIPE)
    assert result.stdout.strip() == b"[2.0, 2.0]"


def test_float8_tensors_go_in_and_come_out(device):
    def function(x, weights):
        quantized = (x * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        return quantized, quantized.float() + weights.t().bfloat16(), weights.half().to(torch.float8_e4m3fn)

    x = torch.linspace(-6, 6, 64, device=device).reshape(8, 8)
    assert check(function, x, x.to(torch.float8_e5m2), tolerance=0).share == 1


def test_a_graph_may_be_retained_at_any_call():
    def function(x, weight):
        return ((x @ weight).tanh() @ weight).sum()

    (ours, _), x, weight = compiled(function), torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    expected = torch.autograd.grad(function(x, weight), weight)
    assert_same(torch.autograd.grad(ours(x, weight), weight), expected)
    loss = ours(x, weight)
    for _ in range(2):
        assert_same(torch.autograd.grad(loss, weight, retain_graph=True), expected)
