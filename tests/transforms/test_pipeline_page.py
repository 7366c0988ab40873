import re

import tir.transforms
from tests.test_docs import ROOT
from tir.transforms.pipeline import default_pipeline

PAGE = ROOT / "docs/pipeline.md"


def test_the_page_lists_the_passes_in_their_order():
    section = PAGE.read_text(encoding="utf-8").split("## The passes")[1].split("##")[0]
    assert re.findall(r"`(\w+)`", section) == [step.name for step in default_pipeline("cuda").passes]


def test_the_package_exports_only_what_the_page_shows():
    shown = set(re.findall(r"`@?(\w+)", PAGE.read_text(encoding="utf-8")))
    assert set(tir.transforms.__all__) <= shown
