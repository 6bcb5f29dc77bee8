"""Changes to bytes as damage makes them, and to text as people and programs do."""

import random
import re

from wdsproc.tar.headers import BLOCK

EDGES = [
    b"\0" * 4,
    b"\xff" * 4,
    b"\xff" * 12,
    b"\x7f\xff\xff\xff",
    b"\x80",
    b"\1",
    b"7" * 11,
    b"-1",
    b" ",
    b"/",
]
WORDS = [
    *b"null true NaN -1 0 1e999 -0.5 99999999999999999999999 [] {} [[]] [null] [1,2]".split(),
    *b"and not in .. * &a *a 2001-13-45".split(),
    b'"',
    *rb"""' ` "" "a" {"a":1} "\ud800" "\u0000" {text} {n} {} , : ( ) [ ] { } - / \ % @ |""".split(),
    *(b"", b" ", b"\t", b"\n", b"\r", b"\0", b"\xff", "é٣²".encode(), b"[" * 2000, b"9" * 5000),
]
_WORD = re.compile(rb'"[^"\n]*"|\[[^][]*\]|[\w.]+|.', re.DOTALL)


def mutated(data: bytes, chance: random.Random) -> bytes:
    for _ in range(chance.choice([1, 1, 2, 5])):
        anywhere = chance.randrange(len(data) + 1)
        field = anywhere // BLOCK * BLOCK + chance.choice([0, 124, 130, 148, 156, 157, 345])
        at = chance.choice([anywhere, chance.randrange(100), field])
        length = chance.choice([1, 4, BLOCK, chance.randrange(3000)])
        other = chance.randrange(len(data) + 1)
        new = chance.choice(
            [
                b"",
                bytes(length),
                chance.randbytes(length),
                chance.choice(EDGES),
                bytes([chance.choice(b"0125LKxgS")]),
                data[other : other + length],
                data,
            ]
        )
        data = data[:at] + new + data[at + chance.choice([len(new)] * 4 + [0, length, len(data)]) :]
    return data


def reworded(data: bytes, chance: random.Random) -> bytes:
    if chance.random() < 0.1:
        return mutated(data, chance)
    words = _WORD.findall(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at = chance.randrange(len(words))
        words[at : at + chance.choice([0, 1, 1, 1])] = [chance.choice(chance.choice([WORDS, WORDS, words]))]
    return b"".join(words)
