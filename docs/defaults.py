"""Makes the API page show a default such as `Options.max_restarts` as its value."""

from typing import Any

import griffe

from shmvec.engine import Options


class ResolveDefaults(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            owner, _dot, name = str(parameter.default).partition(".")
            if owner == "Options":
                parameter.default = repr(getattr(Options, name))
