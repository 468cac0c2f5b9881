"""The rules for the source that import-linter cannot see. Its contracts are in pyproject.toml."""

import re
from collections import Counter

from support import ROOT

COMPILED_LAYERS = ["system", "values", "channel", "rollout", "wrappers"]
COMPILED = sorted(ROOT.glob("csrc/*/*"))
SOURCES = [*sorted(ROOT.glob("shmvec/**/*.py")), *COMPILED]


def text_of(file):
    return file.read_text(encoding="utf-8")


def test_compiled_modules_import_only_from_their_own_layer_and_below():
    level = {file.stem: COMPILED_LAYERS.index(file.parent.name) for file in COMPILED}
    imports = [
        (file.stem, name)
        for file in COMPILED
        for name in re.findall(r"from shmvec\.native\.(\w+) c?import", text_of(file))
    ]
    assert ("env_table", "records") in imports
    assert [(user, used) for user, used in imports if level[used] > level[user]] == []


def test_only_the_engine_and_the_worker_use_the_channel():
    names = "|".join(file.stem for file in COMPILED if file.parent.name in ("channel", "rollout"))
    users = {f.parent.name for f in SOURCES if re.search(rf"native\.({names})\b", text_of(f))}
    assert users == {"channel", "rollout", "engine", "worker"}


def test_no_two_classes_share_a_name():
    definition = re.compile(r"(?m)^ *(?:c?p?def )?(?:class|enum) (\w+)")
    files = [file for file in SOURCES if file.suffix != ".h"]
    # A compiled class is in both the .pyx and the .pxd of its module.
    found = {(f.with_suffix(""), name) for f in files for name in definition.findall(text_of(f))}
    counts = Counter(name for _, name in found)
    assert counts["EnvTable"] and [name for name in counts if counts[name] > 1] == []


def test_no_file_has_more_than_600_lines():
    assert [file.name for file in SOURCES if text_of(file).count("\n") > 600] == []
