import pytest

from wdsproc import UsageError
from wdsproc.core.errors import DataError
from wdsproc.samples.expression import Expression

ABOUT = {"dnsmos": 3.2, "lang": "es", "votes": "2", "tags": ["a", "b"], "m": {"n": 1}, "x.y": 5, "ok": True}
ABOUT |= {"none": None, "nan": float("nan"), "odd-name": 1, "flag": "False"}
ABOUT |= {"cell": "NaN", "big": "9007199254740993", "blank": " ", "ten": "10", "spk_id": 19.0}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ('dnsmos > 3 and lang == "es" and rms_db > -60', True),
        ("3 < dnsmos <= 3.1", False),
        ("lang in ['en', 'es'] and lang not in ('fr',)", True),
        ("'a' in tags and 's' in lang and 'c' not in tags", True),
        ("votes >= 2 and votes == '2' and votes in [2]", True),
        ("m.n == 1 and x.y == 5 and `odd-name` == 1 and lang != '`odd-name`'", True),
        ("ok and ok == true and not flag and flag == false", True),
        ("absent > 0 or absent <= 0 or absent != 1 or absent not in [1] or absent", False),
        ("none != 1 or nan != 1 or m.n.deeper == 1", False),
        ("not absent > 0", True),
        ("big == 9007199254740993 and not cell != 3", True),
        ("blank > 3 or blank != 3", False),
        ("lang != 'es' and lang > 3", False),
        ("lang > 3 or dnsmos != 'n/a'", True),
        ("ten > votes", True),
        ("speaker == 19 and speaker in ['p225', '19']", True),
        ("seconds < 1 or\n not (clipped > 0)", True),
    ],
)
def test_what_holds(text, holds):
    assert Expression(text)(ABOUT, {"rms_db": -20, "seconds": 2, "clipped": 0}) is holds


@pytest.mark.parametrize(
    ("text", "early"),
    [
        ("lang == 'en' and rms_db > -60", False),
        ("lang == 'es' and rms_db > -60", None),
        ("lang == 'es' or rms_db > -60", True),
        ("not (lang == 'es' or seconds > 1)", False),
        ("not seconds > 1", None),
    ],
)
def test_what_metadata_decides_alone(text, early):
    assert Expression(text)(ABOUT, {}) is early


@pytest.mark.parametrize(
    "text",
    ["", "lang = 'es'", "open('x')", "tags[0] == 1", "a + 1 > 2", "a is None", "1", "a in [b]", "a > -'x'"]
    + ["(" * 5000 + "a", "not " * 5000 + "a", "a > 1 && b", "f().x == 1", "\0"],
)
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="--where"):
        Expression(text)


@pytest.mark.parametrize(
    ("cell", "number"),
    [
        ("3,5", 3.5),
        ("-0,125", -0.125),
        ("1234,567", 1234.567),
        ("1,5e-3", 0.0015),
        ("1.234,5", 1234.5),
        ("1,234.5", 1234.5),
        ("1,234,567", 1234567),
        ("1.234", 1.234),
    ],
)
def test_text_that_can_mean_only_one_number_is_that_number(cell, number):
    assert Expression(f"x == {number}")({"x": cell}, {}) is True


@pytest.mark.parametrize("value", ["1,234", "n/a", "3,5,1"])
@pytest.mark.parametrize("text", ["x > 3", "not x > 3", "x != 3", "x not in [3]", "x > 3 or absent", "x"])
def test_any_other_text_beside_a_number_gets_no_verdict(text, value):
    with pytest.raises(DataError, match=f"cannot judge x: '{value}'"):
        Expression(text)({"x": value}, {})


def test_a_value_that_cannot_be_compared_waits_for_a_measure_that_may_decide():
    where = Expression("x > 3 and seconds > 1")
    assert where({"x": [4]}, {}) is None
    assert where({"x": [4]}, {"seconds": 0.5}) is False
    with pytest.raises(DataError, match="have no order"):
        where({"x": [4]}, {"seconds": 2})
