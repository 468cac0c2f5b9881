"""Imports point one way, so that the engine stays one and the fronts stay thin."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"errors"},
    {"system", "native"},
    {"spaces", "legacy"},
    {"processes", "worker", "engine"},
    {"fronts"},
    {"recording"},
    {"integrations"},
    {"cli", "__main__", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def sources():
    for file in [*ROOT.glob("shmvec/**/*.py"), *ROOT.glob("csrc/*/*.p*")]:
        top, name, *_ = file.relative_to(ROOT).with_suffix("").parts
        yield file, "native" if top == "csrc" else name


def test_no_layer_imports_a_later_one():
    for file, layer in sources():
        for imported in re.findall(r"from shmvec(?:\.| import )(\w+)", file.read_text()):
            assert LEVEL[imported] <= LEVEL[layer], f"{file} imports {imported}"


def test_only_the_engine_touches_processes():
    for file, layer in sources():
        if layer not in ("processes", "system"):
            assert not re.search(r"os\.(fork|kill)|subprocess|\.Process\(", file.read_text()), file
