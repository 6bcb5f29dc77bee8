"""The condition of `--where`, on a sample's JSON, key and caption, and on the measures of its sound.

Python's parser reads the text, but the text is never run. `Expression` turns Python's tree into a small tree
of its own, which `_evaluate` walks for each sample.
"""

import ast
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from wdsproc.core.errors import DataError, UsageError
from wdsproc.samples.comparing import TRUTH_WORDS, Incomparable, Relation, compare, compare_order
from wdsproc.samples.metadata import SPEAKER, SPEAKER_KEYS, get_value

INCOMPARABLE = "incomparable_value"
"""The problem code of a sample that a condition can neither keep nor leave out."""
LEVEL_MEASURES = frozenset({"peak_db", "rms_db", "clipped"})
MEASURES = LEVEL_MEASURES | {"seconds", "chars_per_second", "repeated_sound"}

KEY = "__key__"
CAPTION = "caption"
# These names stand for the sample's key and caption, unless its JSON has a field of that name.
_LABEL_BY_NAME = {KEY: KEY, "key": KEY, CAPTION: CAPTION}

_RELATIONS: dict[type, Relation] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# This finds a field's name in backticks. It finds strings too, so that backticks inside them are passed over.
_STRING_OR_QUOTED_NAME = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`([^`]+)`""")
_MAX_CHARACTERS = 1 << 20
_NOT_MEASURED_YET = object()


@dataclass(frozen=True, slots=True)
class _Operand:
    """One side of a comparison. `value` is the constant itself, or the name of what is read."""

    kind: Literal["constant", "field", "label", "measure"]
    value: Any


@dataclass(frozen=True, slots=True)
class _Comparison:
    """Two operands and what lies between them. `operator` is a class of `ast`, such as `Lt` or `In`."""

    operator: type
    left: _Operand
    right: _Operand


@dataclass(frozen=True, slots=True)
class _Negation:
    """A condition with `not` before it."""

    condition: "_Condition"


@dataclass(frozen=True, slots=True)
class _Junction:
    """Conditions that are joined by `or` if `is_or`, and else by `and`."""

    is_or: bool
    conditions: list["_Condition"]


_Condition = _Comparison | _Negation | _Junction
_Verdict = bool | None | Incomparable
"""None says that the measures must decide. `Incomparable` counts only if no other part decides."""


class Expression:
    """A parsed condition. Calling it tests one sample.

    Attributes:
        text: The condition as the user wrote it.
        fields: The names of the JSON's fields that the condition reads.
        labels: Which of `KEY` and `CAPTION` the condition reads.
        measures: The names of the measures of the sound that the condition reads.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: set[str] = set()
        self.labels: set[str] = set()
        self.measures: set[str] = set()
        # This has each name in backticks, by the identifier that stands in for it.
        self._quoted_names: dict[str, str] = {}
        if len(text) > _MAX_CHARACTERS:
            raise UsageError(f"--where is longer than {_MAX_CHARACTERS:,} characters")
        try:
            python_text = _STRING_OR_QUOTED_NAME.sub(self._replace_quoted_name, text)
            # The brackets let the condition have several lines, and begin with a space.
            python_tree = ast.parse(f"({python_text}\n)", mode="eval")
            self._condition = self._parse_condition(python_tree.body)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self._refuse(f"it does not parse ({getattr(error, 'msg', error)})")

    def __call__(self, metadata: Any, facts: Mapping[str, Any]) -> bool | None:
        """Tell whether the condition holds, or return None if that depends on what `facts` still lacks.

        `facts` has those of the sample's measures, its `KEY` and its `CAPTION` that are known so far.
        Raise DataError if the answer rests on a value that cannot be compared, such as `n/a` with a number.
        """
        verdict = _evaluate(self._condition, metadata, facts)
        if isinstance(verdict, Incomparable):
            raise DataError(
                INCOMPARABLE,
                f"--where cannot judge {verdict}. Mend the value, or compare it with quoted text, "
                """as in 'score != "n/a" and score > 3'""",
            )
        return verdict

    def find_present_fields(self, metadata: Any) -> list[str]:
        """Return the names of the condition's fields that this JSON has."""
        return [name for name in self.fields if get_value(metadata, name) is not None]

    def _replace_quoted_name(self, match: re.Match[str]) -> str:
        """Return an identifier that Python can parse for a name in backticks. Leave a string as it is."""
        name = match[1]
        if not name:
            return match[0]
        identifier = f"_quoted_{len(self._quoted_names)}_"
        self._quoted_names[identifier] = name
        return identifier

    def _parse_condition(self, node: ast.expr) -> _Condition:
        """Convert a node of Python's tree that must be true or false."""
        if isinstance(node, ast.BoolOp):
            conditions = list(map(self._parse_condition, node.values))
            return _Junction(is_or=isinstance(node.op, ast.Or), conditions=conditions)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _Negation(self._parse_condition(node.operand))
        if isinstance(node, ast.Compare) and not any(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops):
            return self._parse_comparisons(node)
        # A name by itself asks whether its value is true.
        operand = self._parse_operand(node)
        if operand.kind == "constant":
            self._refuse(f"{ast.unparse(node)} is no condition")
        return _Comparison(ast.Eq, left=operand, right=_Operand("constant", True))

    def _parse_comparisons(self, node: ast.Compare) -> _Condition:
        """Parse a comparison, or a chain of them: `a < b < c` means `a < b and b < c`."""
        operands = [self._parse_operand(side) for side in (node.left, *node.comparators)]
        comparisons: list[_Condition] = []
        for index, op in enumerate(node.ops):
            comparisons.append(_Comparison(type(op), left=operands[index], right=operands[index + 1]))
        return _Junction(is_or=False, conditions=comparisons)

    def _parse_operand(self, node: ast.expr) -> _Operand:
        """Convert a node of Python's tree that must be a value, and note a field or measure that it names."""
        if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            items = [self._parse_operand(item) for item in node.elts]
            if any(item.kind != "constant" for item in items):
                self._refuse(f"{ast.unparse(node)} may hold only numbers and strings in quotation marks")
            return _Operand("constant", [item.value for item in items])

        text = ast.unparse(node)
        if isinstance(node, ast.Name) and text in TRUTH_WORDS:
            return _Operand("constant", TRUTH_WORDS[text])
        parts = text.split(".")
        if isinstance(node, (ast.Name, ast.Attribute)) and all(part.isidentifier() for part in parts):
            # A name in backticks is always a field, as `text` holds only its stand-in.
            if text in MEASURES:
                self.measures.add(text)
                return _Operand("measure", text)
            if text in _LABEL_BY_NAME:
                self.labels.add(_LABEL_BY_NAME[text])
                return _Operand("label", text)
            name = ".".join(self._quoted_names.get(part, part) for part in parts)
            self.fields.add(name)
            return _Operand("field", name)

        unsigned = node
        if isinstance(node, ast.UnaryOp):
            unsigned = node.operand
        if not isinstance(unsigned, ast.Constant) or not isinstance(unsigned.value, (str, int, float)):
            self._refuse(f"{text} is no field, number or string")
        return _Operand("constant", ast.literal_eval(node))

    def _refuse(self, reason: str) -> NoReturn:
        raise UsageError(
            f"--where {self.text[:200]!r}: {reason}. It takes ==, !=, <, <=, >, >=, in, and, or and not, "
            """as in 'dnsmos > 3 and language in ["en", "es"]'"""
        ) from None


def make_absent_fields_error(names: Collection[str], place: str) -> UsageError:
    """Make the error for a condition that asks about fields which no sample of `place` has."""
    shown_names = []
    for name in sorted(names):
        if name == SPEAKER:
            shown_names.append(" or ".join(SPEAKER_KEYS))
        else:
            shown_names.append(name)
    return UsageError(
        f"no sample of {place} has the field {', '.join(shown_names)}, which --where asks about: "
        "correct its spelling, or put it in quotation marks if it is meant as text"
    )


def _evaluate(condition: _Condition, metadata: Any, facts: Mapping[str, Any]) -> _Verdict:
    """Return the verdict of a condition on one sample. It stops at the first part that decides."""
    if isinstance(condition, _Negation):
        return _negate(_evaluate(condition.condition, metadata, facts))
    if isinstance(condition, _Junction):
        verdicts = (_evaluate(part, metadata, facts) for part in condition.conditions)
        return _combine(verdicts, decisive=condition.is_or)

    left = _read_operand(condition.left, metadata, facts)
    right = _read_operand(condition.right, metadata, facts)
    if left is None or right is None:
        return False  # No comparison holds of an absent value, not even `!=` or `not in`.
    if left is _NOT_MEASURED_YET or right is _NOT_MEASURED_YET:
        return None
    if condition.operator in _RELATIONS:
        return _compare_values(condition.operator, left, right, condition)
    return _test_membership(left, right, condition)


def _test_membership(left: Any, right: Any, comparison: _Comparison) -> _Verdict:
    """Evaluate `in` or `not in`, on a text, the keys of an object, a list, or a single value."""
    verdict: _Verdict
    if isinstance(right, (str, dict)):
        if not isinstance(left, str):
            return False
        verdict = left in right
    else:
        items = right if isinstance(right, list) else [right]
        equalities = (_compare_values(ast.Eq, left, item, comparison) for item in items)
        verdict = _combine(equalities, decisive=True)
    if comparison.operator is ast.NotIn:
        return _negate(verdict)
    return verdict


def _negate(verdict: _Verdict) -> _Verdict:
    if isinstance(verdict, bool):
        return not verdict
    return verdict


def _combine(verdicts: Iterable[_Verdict], decisive: bool) -> _Verdict:
    """Join verdicts by `or`, for which True is `decisive`, or by `and`, for which False is.

    If no verdict is decisive, None wins over `Incomparable`, because the measures may yet decide.
    """
    result: _Verdict = not decisive
    for verdict in verdicts:
        if verdict is decisive:
            return decisive
        if result is not None and not isinstance(verdict, bool):
            result = verdict
    return result


def _read_operand(operand: _Operand, metadata: Any, facts: Mapping[str, Any]) -> Any:
    """Return the operand's value for this sample, or None if the sample lacks it."""
    if operand.kind == "constant":
        return operand.value
    if operand.kind == "field":
        return get_value(metadata, operand.value)
    if operand.kind == "measure":
        return facts.get(operand.value, _NOT_MEASURED_YET)
    own_field = get_value(metadata, operand.value)
    if own_field is not None:
        return own_field
    return facts.get(_LABEL_BY_NAME[operand.value], _NOT_MEASURED_YET)


def _compare_values(operator_class: type, left: Any, right: Any, comparison: _Comparison) -> _Verdict:
    """Compare two values. `comparison` is the part of the condition that they come from."""
    is_equality = operator_class in (ast.Eq, ast.NotEq)
    try:
        if is_equality:
            return compare(_RELATIONS[operator_class], left, right)
        return compare_order(_RELATIONS[operator_class], left, right)
    except Incomparable as error:
        text_operand = comparison.left if isinstance(left, str) else comparison.right
        if is_equality and text_operand.kind == "constant":
            # The user's own "n/a" is meant as text, which no number equals.
            return operator_class is ast.NotEq
        names = [side.value for side in (comparison.left, comparison.right) if side.kind != "constant"]
        subject = " and ".join(names) or "its constants"
        return Incomparable(f"{subject}: {error}")
