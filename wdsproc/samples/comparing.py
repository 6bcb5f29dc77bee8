"""Comparing two values of a condition. A table's cells are text, so text may have to be read as a number."""

import math
import re
from collections.abc import Callable
from typing import Any

Relation = Callable[[Any, Any], bool]
TRUTH_WORDS = {"true": True, "false": False}

# In `1,234`, the comma may be a decimal comma or may mark the thousands.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# This matches `3,5` and `1.234,5`.
_DECIMAL_COMMA = re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?")
# This matches `1,234,567` and `1,234.5`.
_THOUSANDS_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


class Incomparable(Exception):
    """Two values have no sure order, or may or may not be equal. The message says why."""


def read_number(text: str) -> float:
    """Read text as a number, with a decimal point or a decimal comma. A blank cell gives NaN."""
    text = text.strip()
    if not text:
        return math.nan
    if text.lower() in TRUTH_WORDS:
        return TRUTH_WORDS[text.lower()]
    if _AMBIGUOUS.fullmatch(text):
        raise Incomparable(f"{text!r} may mean {text.replace(',', '.')} or {text.replace(',', '')}")
    plain = text
    if _DECIMAL_COMMA.fullmatch(text):
        plain = text.replace(".", "").replace(",", ".")
    elif _THOUSANDS_COMMAS.fullmatch(text):
        plain = text.replace(",", "")
    try:
        if plain.lstrip("-+").isdigit():
            return int(plain)  # A float would round a long id.
        return float(plain)
    except ValueError:
        raise Incomparable(f"{text[:60]!r} is no number") from None


def is_number(text: str) -> bool:
    """Tell whether the text is written as a number, even if it could mean either of two numbers."""
    try:
        return not math.isnan(float(read_number(text)))
    except (Incomparable, OverflowError):
        return _AMBIGUOUS.fullmatch(text.strip()) is not None


def compare(relation: Relation, left: Any, right: Any) -> bool:
    """Apply the relation. Text that is compared with a number is read as one. No relation holds of NaN."""
    if isinstance(left, str) and isinstance(right, (int, float)):
        left = read_number(left)
    elif isinstance(right, str) and isinstance(left, (int, float)):
        right = read_number(right)
    if left != left or right != right:  # Only NaN differs from itself.
        return False
    try:
        return relation(left, right)
    except TypeError:
        raise Incomparable(f"{str(left)[:60]} and {str(right)[:60]} have no order") from None


def compare_order(relation: Relation, left: Any, right: Any) -> bool:
    """Apply `<` or its like. Two texts that are both numbers are ordered as numbers, so "10" is above "9"."""
    if isinstance(left, str) and isinstance(right, str) and is_number(left) and is_number(right):
        return relation(read_number(left), read_number(right))
    return compare(relation, left, right)
