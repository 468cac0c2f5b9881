"""Runs the code in the manual. A page that needs more than the test extra is run in its stage."""

import re

import pytest
from support import ROOT, run_page

PAGES = sorted(
    str(page.relative_to(ROOT)) for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
)
WITH_CODE = [page for page in PAGES if "```python" in (ROOT / page).read_text()]
ELSEWHERE = {"docs/trainers.md", "docs/ray.md", "docs/simulators.md"}


@pytest.mark.parametrize("page", sorted(set(WITH_CODE) - ELSEWHERE))
def test_code_runs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", (ROOT / page).read_text()):
        assert (ROOT / page).parent.joinpath(target).exists(), target
