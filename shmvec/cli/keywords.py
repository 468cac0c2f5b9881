"""The keyword arguments of `--env-kwargs`: read from text, and written back as Python."""

import argparse
import ast
import contextlib
import json
import keyword
import math
import re
from collections.abc import Mapping
from typing import Any

_WORDS = {"true": True, "false": False, "null": None}
_WORDS_FOR_NUMBERS = {"inf": math.inf, "infinity": math.inf, "nan": math.nan}
_NOT_A_LITERAL = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
_NAME = re.compile(r"\s*(\w+)\s*=")
_VALUE_ENDS = re.compile(r",(?=\s*\w+\s*=)|,?\s*\Z")
_PLAIN_TEXT = re.compile(r"[^=,\[({'\"]*")  # such as a path, or 8x8


def keywords(text: str) -> dict[str, Any]:
    """Parses a JSON object, a Python dict, or `name=value, ...`, where strings need no quotes."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    with contextlib.suppress(*_NOT_A_LITERAL):
        return dict(**_literal(text)) if text.lstrip().startswith("{") else _pairs(text)
    raise argparse.ArgumentTypeError(f"{text} is neither a JSON object nor name=value")


def _pairs(text: str) -> dict[str, Any]:
    pairs, position = {}, 0
    while text[position:].strip():
        if not (name := _NAME.match(text, position)) or name[1] in pairs:
            raise ValueError(text)
        pairs[name[1]], position = _value(text, name.end())
    return pairs


def _value(text: str, start: int) -> tuple[Any, int]:
    """Parses the value at `start`. Returns the value, and the position after it.

    A value ends with the text, or at the first comma before a `name=` that is outside brackets and
    quotes.
    """
    for end in _VALUE_ENDS.finditer(text, start):
        source = text[start : end.start()].strip()
        with contextlib.suppress(*_NOT_A_LITERAL):
            return _literal(source), end.end()
        if _PLAIN_TEXT.fullmatch(source):
            return source, end.end()
    raise ValueError(text)


def _literal(source: str) -> Any:
    tree = ast.parse(source.strip(), mode="eval")
    # Python would read plain text such as 1#a as a number with a comment.
    if "#" in source and _PLAIN_TEXT.fullmatch(source):
        raise ValueError(source)
    return ast.literal_eval(_Words().visit(tree))


class _Words(ast.NodeTransformer):
    """Makes a constant of each bare word: a string, unless it is a word such as true or inf."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        words: dict[str, Any] = _WORDS | _WORDS_FOR_NUMBERS
        return ast.Constant(words.get(node.id.lower(), node.id))


def as_arguments(kwargs: Mapping[str, Any]) -> list[str]:
    """The source text of each keyword argument, as it would stand in a Python call."""
    return [
        f"{name}={_source(value)}"
        if name.isidentifier() and not keyword.iskeyword(name)
        else f"**{{{name!r}: {_source(value)}}}"
        for name, value in kwargs.items()
    ]


def _source(value: Any) -> str:
    # The repr of infinity is a bare inf, which Python could not evaluate.
    return ast.unparse(_Words().visit(ast.parse(repr(value), mode="eval")))
