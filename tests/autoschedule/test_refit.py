"""The script that refits the cost model, on times that another GPU's rates would give."""

from pathlib import Path

import pytest

from scripts.bench import refit
from tir.ir.target import DEFAULT_GPU
from tir.transforms.autoschedule.gpu import cost_model
from tir.transforms.autoschedule.gpu.gemm_configs import EpilogueShape, GemmShape, best_configs

OLD = cost_model.rates_of(DEFAULT_GPU)
OTHER = OLD._replace(copied_bytes=30, copy=4000)


def test_the_fit_finds_the_rates_that_decide_a_choice_and_keeps_the_others():
    plain = 1, "wgmma", 2, (False, False), (True, True), (True, True), EpilogueShape()
    shapes = [GemmShape(*sizes, *plain) for name, *sizes in refit.cases(12, 0) if name == "linear"]
    offered = [[each.workload for each in best_configs(shape, DEFAULT_GPU, True)] for shape in shapes]
    timed = [[(work, cost_model.cycles(work, DEFAULT_GPU, OTHER) / 1.7e9) for work in case] for case in offered]
    fitted = refit.fit(OLD, timed, DEFAULT_GPU)
    assert refit.error(fitted, timed, DEFAULT_GPU) < refit.error(OLD, timed, DEFAULT_GPU) / 10
    assert fitted.l2_bytes == OLD.l2_bytes


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_the_written_row_is_the_one_that_the_model_reads(arch):
    namespace = {}
    exec(refit.with_row(Path(cost_model.__file__).read_text(), arch, OTHER), namespace)
    assert namespace["RATES"] == {**cost_model.RATES, arch: OTHER}
