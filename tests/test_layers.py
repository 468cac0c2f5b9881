"""Imports point one way, and fronts use only the engine's interface."""

import ast
import re

import pytest
from support import ROOT

from shmvec import engine

# What each layer may import, besides itself and errors. A name that is in both csrc/ and shmvec/
# is one layer.
BELOW = {
    "errors": set(),
    "system": set(),
    "values": {"system"},
    "channel": {"system", "values"},
    "spaces": {"system", "values"},
    "legacy": {"spaces"},
    "processes": {"system"},
    "worker": {"system", "values", "channel", "spaces", "processes"},
    "engine": {"system", "values", "channel", "spaces", "processes", "worker"},
    "progress": set(),
    "fronts": {"spaces", "engine", "progress"},
    "recording": {"system", "values", "spaces", "engine", "fronts"},
    "wrappers": {"values"},
    "integrations": {"system", "values", "spaces", "engine", "fronts", "recording", "wrappers"},
    "cli": {
        "system",
        "progress",
        "values",
        "spaces",
        "engine",
        "fronts",
        "recording",
        "wrappers",
        "integrations",
    },
    "__main__": {"cli"},
    "__init__": {"system", "spaces", "legacy", "fronts", "wrappers"},
}
ABOVE_ENGINE = {"fronts", "recording", "integrations", "cli"}
NATIVE = {file.stem: file.parent.name for file in ROOT.glob("csrc/*/*.p*")}
FILES = [*ROOT.glob("shmvec/**/*.py"), *ROOT.glob("csrc/*/*.p*")]


def violations(layer, source):
    for first, second in re.findall(r"(?:from|import) shmvec(?:\.| import )(\w+)\.?(\w*)", source):
        imported = NATIVE[second] if first == "native" else first
        if imported not in {layer, "errors"} | BELOW[layer]:
            yield f"imports {imported}"
        elif imported == "engine" and second and layer in ABOVE_ENGINE:
            yield f"imports engine.{second}"
    if layer not in ("processes", "system"):
        yield from re.findall(r"os\.fork\(|os\.kill|subprocess|\.Process\(|import signal", source)
    if layer in ABOVE_ENGINE:
        verbs = {*filter(lambda name: name[0] != "_", dir(engine.Engine)), "num_envs", "processes"}
        for node in ast.walk(ast.parse(source)):
            is_use = isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("engine")
            if is_use and node.attr not in verbs:
                yield f"uses engine.{node.attr}"


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_a_file_keeps_to_its_layer(file):
    layer = file.relative_to(ROOT).with_suffix("").parts[1]
    assert layer == "native" or list(violations(layer, file.read_text())) == []


@pytest.mark.parametrize(
    ("layer", "source"),
    [
        ("channel", "from shmvec.engine.engine import Engine"),
        ("values", "from shmvec.native.slots cimport SlotRing"),
        ("processes", "from shmvec.native.control_block import Op"),
        ("worker", "import shmvec.fronts.vector"),
        ("engine", "os.kill(pid, 9)"),
        ("fronts", "from shmvec.engine.supervisor import Failure"),
        ("fronts", "from shmvec.native.env_table import EnvTable"),
        ("fronts", "self._engine._table.cancel(None)"),
        ("integrations", "engine.dispatcher.send()"),
    ],
)
def test_a_violation_is_noticed(layer, source):
    assert len(list(violations(layer, source))) == 1
