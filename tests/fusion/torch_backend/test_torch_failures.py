"""What happens when tir fails, and when the data is at fault."""

import functools

import pytest

from tests.fusion.torch_backend.support import assert_same, check, compiled, torch


def _fail(*args, **options):
    raise KeyError("a fault in tir")


@pytest.mark.parametrize(
    "stage",
    [
        "torch_backend.compiler.min_cut_rematerialization_partition",
        "torch_backend.translation._check_form",
        "torch_backend.partition.translate",
        "kernels.schedule_function",
    ],
)
def test_whatever_stage_fails_pytorch_takes_over(monkeypatch, recwarn, stage):
    from tir.fusion import executor, kernels

    def function(x, weight):
        rows = (x @ weight).view(-1, 2).logcumsumexp(1)
        return (rows.t() * torch.full_like(rows.t(), 2)).reshape(x.shape[0], -1).softmax(1).square()

    monkeypatch.setattr(executor, "_plans_of", functools.cache(executor._plans_of.__wrapped__))
    monkeypatch.setattr(kernels, "_specializations", functools.cache(kernels._specializations.__wrapped__))
    monkeypatch.setattr(f"tir.fusion.{stage}", _fail)
    ours, report = compiled(function, dynamic=(is_dynamic := stage == "kernels.schedule_function"))
    weight = torch.randn(3, 4, requires_grad=True)
    for x in (torch.randn(5, 3), torch.randn(7, 3))[: 1 + is_dynamic]:
        results = ours(x, weight), function(x, weight)
        assert_same(*results)
        assert_same(*(torch.autograd.grad(each.sum(), weight) for each in results))
    for _ in range(10 * is_dynamic):  # Each call finds another op at fault.
        ours(x, weight).sum().backward()
    assert report.share == 0
    assert any(each.reason.endswith(": KeyError: 'a fault in tir'") for each in report.fallbacks)
    assert stage.endswith("_check_form") or "runs in PyTorch" in str(recwarn.pop(RuntimeWarning).message)


def test_a_kernel_that_cannot_be_built_costs_one_op(monkeypatch):
    from tir.fusion import kernels

    def function(x, cache):
        for _ in range(2):
            x = (x * 0.71875).erf().softmax(1) + cache.add_(1)
        return x

    def without_erf(job, build=kernels._build):
        return _fail() if "erf" in job.func.script() else build(job)

    monkeypatch.setattr(kernels, "_build", without_erf)
    (ours, report), x, caches = compiled(function), torch.randn(3, 4), torch.zeros(2, 4).unbind()
    with pytest.warns(RuntimeWarning, match="a fault in tir") as warned:
        for _ in range(2):
            assert_same(ours(x, caches[0]), function(x, caches[1]))
    assert [each.op for each in report.fallbacks] == ["aten.erf.default"] * 2
    assert len(warned) == 1 and all(each.last_segments() for each in report.fusions)


def test_pytorch_takes_over_when_a_launch_fails(monkeypatch):
    monkeypatch.setattr("tir.fusion.plan._native_call", lambda *args: _fail)
    with pytest.warns(RuntimeWarning, match="a fault in tir"):
        assert check(lambda x: x * 0.123, torch.ones(3)).share == 0


def test_pytorch_takes_over_after_an_op_whose_traced_shape_is_wrong():
    @torch.library.custom_op("tir_tests::distinct", mutates_args=())
    def distinct(x: torch.Tensor) -> torch.Tensor:
        return x.unique()

    distinct.register_fake(lambda x: x.new_empty(1))
    with pytest.warns(RuntimeWarning, match="another shape than it was traced with"):
        check(lambda x: distinct(x).exp().sum(), torch.tensor([1.0, 2, 2, 3]))


def test_an_integer_divisor_of_zero_is_an_error_and_no_reason_to_give_up():
    def function(a, b):
        return a // b  # The division.

    (ours, report), a = compiled(function), torch.tensor([5, -7])
    with pytest.raises(RuntimeError, match="floor_divide.*by zero\n.*The division"):
        ours(a, torch.tensor([2, 0]))
    assert ours(a, torch.tensor([2, 2])).tolist() == [2, -4]
    assert report.share == 1


def test_a_division_that_a_where_discards_does_not_fail(device):
    ours, report = compiled(lambda a, b: torch.where(b != 0, a // b, -1))
    for _ in range(2):
        assert ours(*torch.tensor([[5, -7], [0, 2]], device=device)).tolist() == [-1, -4]
    assert report.share == 1


def test_the_backward_pass_frees_a_saved_tensor_after_the_last_kernel_that_reads_it(monkeypatch):
    from torch.multiprocessing.reductions import StorageWeakRef

    from tir.fusion import plan

    def function(x, weight):
        for _ in range(3):
            x = (x @ weight).sin()
        return x.sum()

    def counted(launch_list, arguments, call=plan._native_call):
        step = call(launch_list, arguments)
        return lambda slots: alive.append(sum(not each.expired() for each in saved)) or step(slots)

    alive, saved = [], []
    monkeypatch.setattr(plan, "_native_call", counted)
    monkeypatch.setattr("tir.fusion.memory._MIN_SLACK", 0)
    loss = compiled(function)[0](torch.randn(6, 9), torch.randn(9, 9, requires_grad=True))
    saved += [StorageWeakRef(each.untyped_storage()) for each in loss.grad_fn.saved_tensors]
    alive.clear()
    loss.backward()
    assert alive[-1] <= alive[0] - 3


def test_a_batch_of_gradients_costs_later_calls_no_op():
    (ours, report), x = compiled(lambda x: x.sin() * 2), torch.randn(3, requires_grad=True)
    (jacobian,) = torch.autograd.grad(ours(x), x, torch.eye(3), is_grads_batched=True)
    assert_same(jacobian, torch.diag(x.cos() * 2))
    assert report.share == 1
