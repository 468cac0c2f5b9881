"""Imports point one way, fronts use only the engine's interface, and the system stays below."""

import ast
import io
import re
import tokenize

import pytest
from envs import Counter
from support import ROOT, vector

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
    "evaluation": {"system", "values", "spaces", "engine", "progress", "fronts", "wrappers"},
    "wrappers": {"values", "spaces"},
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
    "__init__": {"system", "spaces", "legacy", "engine", "fronts", "wrappers"},
}
ABOVE_ENGINE = {"fronts", "evaluation", "recording", "integrations", "cli"}
ENGINE_MEMBERS = {
    "step", "send", "wait", "take", "take_each", "cancel", "find", "rollout", "close",
    "stats", "worker_pids", "processes", "call", "results",
}  # fmt: skip
# Code that knows of forks, signals or descriptors. Python's own check for Ctrl-C is no such code.
SYSTEM_NAMES = re.compile(
    r"(?i:fork|(?<!PyErr_Check)signal|descriptor|pthread|spawn(?!_key))"
    r"|^SIG[A-Z]|^(posix|subprocess|fcntl|select|selectors|resource|fileno|Popen|Process)$"
    r"|^(pwrite|pread|ftruncate|fsync|dup2?|pipe|killpg|waitpid|setpgid|PAGESIZE|MAP_\w+)$"
)
SYSTEM_TEXT = re.compile(r"""os\.(open|close|read|write|kill)\(|#include|[=!]= "(fork|spawn)""")
NATIVE = {file.stem: file.parent.name for file in ROOT.glob("csrc/*/*.p*")}
FILES = [*ROOT.glob("shmvec/**/*.py"), *ROOT.glob("csrc/*/*.p*")]


def names(source):
    """Those in the code. Comments, docstrings and messages may speak of anything."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return {token.string for token in tokens if token.type == tokenize.NAME}


def docless(source):
    return re.sub(r'(?s)""".*?"""', "", source)


def violations(layer, source):
    for first, second in re.findall(r"(?:from|import) shmvec(?:\.| import )(\w+)\.?(\w*)", source):
        imported = NATIVE[second] if first == "native" else first
        if imported not in {layer, "errors"} | BELOW[layer]:
            yield f"imports {imported}"
        elif imported == "engine" and second and layer in ABOVE_ENGINE:
            yield f"imports engine.{second}"
    if layer not in ("processes", "system"):
        yield from (f"knows of {name}" for name in names(source) if SYSTEM_NAMES.search(name))
        yield from (f"knows of {match[0]}" for match in SYSTEM_TEXT.finditer(source))
    if layer in ("worker", "channel"):
        yield from (f"knows of {name}" for name in names(source) if "agent" in name.lower())
    yield from re.findall(r"""["']_?restart(?:ed|_cause)["']""", docless(source))
    if layer in ABOVE_ENGINE:
        for node in ast.walk(ast.parse(source)):
            is_use = isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("engine")
            if is_use and node.attr not in ENGINE_MEMBERS:
                yield f"uses engine.{node.attr}"


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_a_file_keeps_to_its_layer(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    layer = "evaluation" if "evaluation" in parts else parts[1]
    assert layer == "native" or list(violations(layer, file.read_text())) == []


@pytest.mark.parametrize(
    ("layer", "source"),
    [
        ("channel", "from shmvec.engine.engine import Engine"),
        ("values", "from shmvec.native.slots cimport SlotRing"),
        ("processes", "from shmvec.native.control_block import Op"),
        ("worker", "import shmvec.fronts.vector"),
        ("engine", "os.kill(pid, 9)"),
        ("engine", "os.register_at_fork(after_in_child=disown)"),
        ("engine", 'if self.method == "fork": pass'),
        ("engine", "code == -SIGKILL"),
        ("channel", "from posix.mman cimport munmap"),
        ("channel", "os.pwrite(self.spill.number, data, 0)"),
        ("channel", "pthread_atfork(NULL, NULL, count)"),
        ("channel", 'cdef extern from *:\n    "#include <unistd.h>"'),
        ("worker", "from shmvec.system.segment import Descriptor"),
        ("worker", "isinstance(env, AgentDicts)"),
        ("recording", "file.fileno()"),
        ("fronts", "lost = 'restarted' in info"),
        ("fronts", "engine.outstanding"),
        ("fronts", "from shmvec.engine.supervisor import Failure"),
        ("fronts", "from shmvec.native.env_table import EnvTable"),
        ("fronts", "self._engine._table.cancel(None)"),
        ("integrations", "engine.dispatcher.send()"),
    ],
)
def test_a_violation_is_noticed(layer, source):
    assert len(list(violations(layer, source))) == 1


def test_the_engine_has_these_public_members_and_no_more():
    with vector([Counter], num_workers=0) as envs:
        assert {name for name in dir(envs._engine) if name[0] != "_"} == ENGINE_MEMBERS
