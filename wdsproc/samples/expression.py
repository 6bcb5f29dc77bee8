"""`--where`: a condition on a sample's JSON and its measures. Python parses it, and never runs it."""

import ast
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from wdsproc.core.errors import DataError, UsageError
from wdsproc.samples.comparing import TRUTH_WORDS, Incomparable, Relation, compare, compare_order
from wdsproc.samples.metadata import SPEAKER, SPEAKER_KEYS, value_of

INCOMPARABLE = "incomparable_value"
"""The problem code of a sample that a condition can neither keep nor leave out."""
LEVEL_MEASURES = frozenset({"peak_db", "rms_db", "clipped"})
MEASURES = LEVEL_MEASURES | {"seconds", "chars_per_second", "repeated_sound"}
_ORDERS: dict[type, Relation] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`([^`]+)`""")
_MAX_CHARACTERS = 1 << 20
_NOT_YET = object()

Node = tuple[Any, ...]
_Verdict = bool | None | Incomparable
"""None is left for the measures to decide. `Incomparable` counts only if no other part decides."""


class Expression:
    """`fields` are those of the JSON that it reads, and `measures` those of the sound."""

    def __init__(self, text: str) -> None:
        self.text, self.fields, self.measures = text, set[str](), set[str]()
        self._quoted: dict[str, str] = {}
        if len(text) > _MAX_CHARACTERS:
            raise UsageError(f"--where is longer than {_MAX_CHARACTERS:,} characters")
        try:
            source = _QUOTED.sub(self._as_name, text)
            self._tree = self._condition(ast.parse(f"({source}\n)", mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self._refuse(f"it does not parse ({getattr(error, 'msg', error)})")

    def __call__(self, metadata: Any, measures: Mapping[str, Any] | None) -> bool | None:
        """Say whether the condition holds. Without `measures`, None says that they would decide.

        Raises DataError if the answer rests on a value that cannot be compared, such as `n/a` with a number.
        """
        verdict = _holds(self._tree, metadata, measures)
        if isinstance(verdict, Incomparable):
            raise DataError(
                INCOMPARABLE,
                f"--where cannot judge {verdict}. Mend the value, or compare it with quoted text, "
                """as in 'score != "n/a" and score > 3'""",
            )
        return verdict

    def present(self, metadata: Any) -> list[str]:
        """Name the condition's fields that this JSON has."""
        return [name for name in self.fields if value_of(metadata, name) is not None]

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
        if isinstance(node, ast.Name) and text in TRUTH_WORDS:
            return "constant", TRUTH_WORDS[text]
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


def absent_fields_error(names: Collection[str], place: str) -> UsageError:
    """Make the error for a condition that asks about fields which no sample has."""
    shown = [" or ".join(SPEAKER_KEYS) if name == SPEAKER else name for name in sorted(names)]
    return UsageError(
        f"no sample of {place} has the field {', '.join(shown)}, which --where asks about: "
        "correct its spelling, or put it in quotation marks if it is meant as text"
    )


def _holds(node: Node, metadata: Any, measures: Mapping[str, Any] | None) -> _Verdict:
    kind, *parts = node
    if kind == "not":
        return _negated(_holds(parts[0], metadata, measures))
    if kind in ("and", "or"):
        return _combined((_holds(part, metadata, measures) for part in parts), decisive=kind == "or")
    left, right = (_read(part[0], part[1], metadata, measures) for part in parts)
    if left is None or right is None:
        return False
    if left is _NOT_YET or right is _NOT_YET:
        return None
    if kind in _ORDERS:
        return _related(kind, left, right, parts)
    if isinstance(right, (str, dict)):
        return isinstance(left, str) and (left in right) == (kind is ast.In)
    items = right if isinstance(right, list) else [right]
    found = _combined((_related(ast.Eq, left, item, parts) for item in items), decisive=True)
    return found if kind is ast.In else _negated(found)


def _negated(verdict: _Verdict) -> _Verdict:
    return not verdict if isinstance(verdict, bool) else verdict


def _combined(verdicts: Iterable[_Verdict], decisive: bool) -> _Verdict:
    """Join verdicts by `or`, for which True is `decisive`, or by `and`, for which False is."""
    result: _Verdict = not decisive
    for verdict in verdicts:
        if verdict is decisive:
            return decisive
        if result is not None and not isinstance(verdict, bool):
            result = verdict
    return result


def _read(kind: str, value: Any, metadata: Any, measures: Mapping[str, Any] | None) -> Any:
    if kind == "measure":
        return _NOT_YET if measures is None else measures.get(value)
    return value_of(metadata, value) if kind == "field" else value


def _related(kind: type, left: Any, right: Any, sides: list[Node]) -> _Verdict:
    """Compare two values. `sides` are the parts of the condition that they come from."""
    is_equality = kind in (ast.Eq, ast.NotEq)
    try:
        if is_equality:
            return compare(_ORDERS[kind], left, right)
        return compare_order(_ORDERS[kind], left, right)
    except Incomparable as error:
        text_side = sides[0] if isinstance(left, str) else sides[1]
        if is_equality and text_side[0] == "constant":
            return kind is ast.NotEq  # the user's own "n/a" is meant as text, which no number equals
        names = [name for source, name in sides if source != "constant"]
        return Incomparable(f"{' and '.join(names) or 'its constants'}: {error}")
