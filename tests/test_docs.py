"""Runs the code in the manual. A page that needs more than the test extra is run in its stage."""

import re
import subprocess
import sys

import numpy as np
import pytest
from old_style import Kitchen
from support import ROOT, run_page

import shmvec

PAGES = sorted(
    page.relative_to(ROOT).as_posix() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
)
ELSEWHERE = {f"docs/guides/{name}.md" for name in ("trainers", "ray", "simulators")}
TUTORIAL = "docs/tutorial.md"


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


WITH_CODE = {page for page in PAGES if "```python" in text_of(page)}


@pytest.mark.parametrize("page", sorted(WITH_CODE - ELSEWHERE - {TUTORIAL}))
def test_code_runs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.timeout(180)
def test_the_tutorial_gets_the_same_reward_before_and_after(tmp_path):
    def last_line(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return result.stdout.splitlines()[-1]

    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", text_of(TUTORIAL), re.DOTALL))
    (tmp_path / "cheetah.py").write_text(script := blocks["python"])
    before = last_line("cheetah.py")
    verdict = last_line("-m", "shmvec", "check", "cheetah:make_env")
    assert "is fit to vectorise" in verdict and "a process for each env" not in verdict
    for hunk in blocks["diff"].split("\n\n"):
        old, new = ("\n".join(re.findall(f"(?m)^[{sign}](.*)", hunk)) for sign in "-+")
        assert old in script
        script = script.replace(old, new)
    (tmp_path / "cheetah.py").write_text(script)
    assert last_line("cheetah.py").split("reward")[1] == before.split("reward")[1]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_and_paths_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", text_of(page)):
        assert (ROOT / page).parent.joinpath(target).exists(), target
    for path in re.findall(r"`((?:examples|bench|tests)/[\w/.]+)`", text_of(page)):
        assert (ROOT / path).exists(), path


def test_pages_that_the_source_names_exist():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("shmvec/**/*.py"))
    named = set(re.findall(r"docs/[\w/]+\.md", source))
    assert named and named <= set(PAGES)


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"(?m)^::: shmvec\.(\w+)$", text_of("docs/reference/api.md"))
    assert sorted(listed) == sorted([*shmvec.__all__, "recording"])


def test_the_manuals_recipe_for_libero_equals_its_own_evaluation():
    def policy(observations, rows=None):
        height, _ = observations["state"].T
        return np.outer(np.where(height > 0, -50, 0.25), np.ones(7))

    page = text_of("docs/guides/simulators.md")
    exec(re.search(r"(?s)## LIBERO.*?```python(.*?)```", page)[1], recipe := dict(globals()))
    states, want = np.array([[5, 0], [4.5, 90], [6, -50]]), []
    for state in states:
        (env := Kitchen()).set_init_state(state)
        for _ in range(5):
            observation, *_ = env.step(np.zeros(7))
        steps, done = 0, False
        while steps < 600 and not done:
            observation, _, done, _ = env.step(policy(observation)[0])
            steps += 1
        want.append((done, steps))
    got = recipe["evaluate_libero"](Kitchen, states, policy)
    assert list(zip(got.successes, got.lengths, strict=True)) == want
    assert got.success_rates == {0: 2 / 3}
