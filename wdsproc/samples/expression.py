"""`--where`: a condition on a sample's JSON and its measures. Python parses it, and never runs it."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from wdsproc.core.errors import UsageError

SPEAKER_KEYS = ("speaker", "speaker_id", "client_id")
LEVEL_MEASURES = frozenset({"peak_db", "rms_db", "clipped"})
MEASURES = LEVEL_MEASURES | {"seconds", "chars_per_second", "repeated_sound"}
_ORDERS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_WORDS = {"true": True, "false": False}
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`([^`]+)`""")
_MOST_CHARACTERS = 1 << 20
_NOT_YET = object()

Node = tuple[Any, ...]


class Expression:
    """`fields` are those of the JSON that it reads, and `measures` those of the sound."""

    def __init__(self, text: str) -> None:
        self.text, self.fields, self.measures = text, set[str](), set[str]()
        self._quoted: dict[str, str] = {}
        if len(text) > _MOST_CHARACTERS:
            raise UsageError(f"--where is longer than {_MOST_CHARACTERS:,} characters")
        try:
            source = _QUOTED.sub(self._as_name, text)
            self._tree = self._condition(ast.parse(f"({source}\n)", mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self._refuse(f"it does not parse ({getattr(error, 'msg', error)})")

    def __call__(self, metadata: Any, measures: Mapping[str, Any] | None) -> bool | None:
        """Without `measures`, None says that they would decide."""
        return _holds(self._tree, metadata, measures)

    def present(self, metadata: Any) -> list[str]:
        return [name for name in self.fields if field_of(metadata, name) is not None]

    def _as_name(self, match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        self._quoted[name := f"_quoted_{len(self._quoted)}_"] = match[1]
        return name

    def _condition(self, node: ast.expr) -> Node:
        if isinstance(node, ast.BoolOp):
            return "or" if isinstance(node.op, ast.Or) else "and", *map(self._condition, node.values)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return "not", self._condition(node.operand)
        if isinstance(node, ast.Compare) and not {ast.Is, ast.IsNot} & set(map(type, node.ops)):
            sides = [self._value(side) for side in (node.left, *node.comparators)]
            return "and", *((type(op), *sides[n : n + 2]) for n, op in enumerate(node.ops))
        if (value := self._value(node))[0] == "constant":
            self._refuse(f"{ast.unparse(node)} is no condition")
        return ast.Eq, value, ("constant", True)

    def _value(self, node: ast.expr) -> Node:
        if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            items = [self._value(item) for item in node.elts]
            if any(kind != "constant" for kind, _ in items):
                self._refuse(f"{ast.unparse(node)} may hold only numbers and strings in quotation marks")
            return "constant", [value for _, value in items]
        text = ast.unparse(node)
        if isinstance(node, ast.Name) and text in _WORDS:
            return "constant", _WORDS[text]
        if isinstance(node, (ast.Name, ast.Attribute)) and all(map(str.isidentifier, text.split("."))):
            name = ".".join(self._quoted.get(part, part) for part in text.split("."))
            (self.measures if text in MEASURES else self.fields).add(name)
            return "measure" if text in MEASURES else "field", name
        number = node.operand if isinstance(node, ast.UnaryOp) else node
        if not isinstance(number, ast.Constant) or not isinstance(number.value, (str, int, float)):
            self._refuse(f"{text} is no field, number or string")
        return "constant", ast.literal_eval(node)

    def _refuse(self, why: str) -> NoReturn:
        raise UsageError(
            f"--where {self.text[:200]!r}: {why}. It takes ==, !=, <, <=, >, >=, in, and, or and not, "
            """as in 'dnsmos > 3 and language in ["en", "es"]'"""
        ) from None


def field_of(metadata: Any, name: str) -> Any:
    """`a.b` is that key if there is one, else `b` inside `a`. Null and NaN are missing, which gives None."""
    if not isinstance(metadata, dict):
        return None
    outer, dot, inner = name.partition(".")
    value = metadata.get(name) if name in metadata or not dot else field_of(metadata.get(outer), inner)
    return value if value == value else None


def known_as(metadata: Any, name: str) -> Any:
    """`field_of`, where a blank is missing too and `speaker` goes by any of its names."""
    values = (field_of(metadata, each) for each in (SPEAKER_KEYS if name == SPEAKER_KEYS[0] else [name]))
    return next((value for value in values if value is not None and str(value).strip()), None)


def _holds(node: Node, metadata: Any, measures: Mapping[str, Any] | None) -> bool | None:
    kind, *parts = node
    if kind in ("and", "or", "not"):
        results = {_holds(part, metadata, measures) for part in parts}
        if kind == "not":
            return None if None in results else False in results
        decisive = kind == "or"
        return decisive if decisive in results else None if None in results else not decisive
    left, right = (_read(part[0], part[1], metadata, measures) for part in parts)
    if left is None or right is None:
        return False
    if left is _NOT_YET or right is _NOT_YET:
        return None
    if kind in _ORDERS:
        return _compare(kind, left, right)
    if isinstance(right, (str, dict)):
        return isinstance(left, str) and (left in right) == (kind is ast.In)
    items = right if isinstance(right, list) else [right]
    return any(_compare(ast.Eq, left, item) for item in items) == (kind is ast.In)


def _read(kind: str, value: Any, metadata: Any, measures: Mapping[str, Any] | None) -> Any:
    if kind == "measure":
        return _NOT_YET if measures is None else measures.get(value)
    return field_of(metadata, value) if kind == "field" else value


def _compare(kind: type, left: Any, right: Any) -> bool:
    """A table's cells are text, so text beside a number or a truth value is read as one."""
    try:
        if isinstance(left, str) != isinstance(right, str):
            left, right = (_number(side) if isinstance(side, str) else side for side in (left, right))
        return left == left and right == right and _ORDERS[kind](left, right)
    except (TypeError, ValueError):
        return False


def _number(text: str) -> float:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return int(text) if text.strip().lstrip("-").isdigit() else float(text)
