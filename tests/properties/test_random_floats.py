"""An automatic schedule keeps to what the semantics allow of floats, and the intervals notice when it does not."""

import itertools
import re

import pytest

from tests.properties import float_programs
from tests.properties.comparison import Disagreement
from tests.properties.float_programs import FloatProgram
from tests.support import needs_gpu
from tir.script import from_source


@pytest.mark.parametrize(("target", "seeds"), [("llvm", range(109, 116)), ("cuda-sim", range(206, 214))])
def test_a_schedule_gives_only_what_the_semantics_allow(target, seeds):
    rules = {rule for seed in seeds for rule in FloatProgram(seed, target).check()}
    assert rules >= {"transpose", "reduction", "inner_persistent"}


def test_a_schedule_for_the_gpu_gives_only_what_the_semantics_allow():
    needs_gpu()
    for seed in (*range(8), 105882):  # In the last, the mean of a one-pass variance overflows.
        FloatProgram(seed, "cuda").check()


# An edit of the script that keeps the result for real numbers, and what the script must have for it to matter.
EDITS = {
    "max commutes": (r"T\.max\((\(.*\)), (T\d+\[[\w, ]*\])\)$", r"T.max(\2, \1)", ""),
    "a sum starts from 0.0": (r"\(-0\.0\)$", "(0.0)", " + "),
    "plain loops are summed backwards": (r"for j in range\(J\)", "for j in range(J - 1, -1, -1)", "_acc + "),
    "a product is fused where it is used again": (
        r"(T\d+)\[(.*?)\] = (In\d\[.*?\]) \* (T\.float32\(.*?\))$((?s:.*?))T\.exp\(\1\[.*?\] - (T\d+\[.*?\])\)",
        r"\1[\2] = \3 * \4\5T.exp(T.fma(\3, \4, -\6))",
        "",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_rewrite_that_changes_a_value_is_caught(name, monkeypatch):
    pattern, replacement, word = EDITS[name]

    def edited(text):
        return re.sub(pattern, replacement, text, flags=re.MULTILINE)

    monkeypatch.setattr(float_programs, "from_source", lambda text: from_source(edited(text)))
    programs = (FloatProgram(seed, "llvm") for seed in range(2000))
    with pytest.raises(Disagreement, match="are wrong"):
        for program in itertools.islice((p for p in programs if word in p.text and edited(p.text) != p.text), 12):
            program.check()
