"""Seeded awkward values. FUZZ_SCALE multiplies the rounds of every fuzz test, and SEED chooses them."""

import os

SCALE, SEED = int(os.environ.get("FUZZ_SCALE", 1)), int(os.environ.get("SEED", 1))
NUMBERS = [0, 1, -1, 2, 1000, 2**31 - 1, 2**31, -(2**31), 2**53, 2**63, 10**400, 0.5, -0.0, 1e-320, 1e9, 1e308]
NUMBERS += [float("nan"), float("inf")]
TEXTS = ["", " ", "a", "\0", "a\0b", "\ud800", "\r\n", "\x1b[2J", "\U0001f600", "\uffff", "\u2028", "\u0661", "\u00b2"]
TEXTS += ["..", "%", "%zz", "_", "'", '"', "\\", "$.a[0]", "?", ":a", "{0}", "<b>", "null", "x" * 513, "\u20ac" * 512]
TEXTS += ["0001-01-01", "0001-01-01T00:00+23:59", "9999-12-31T23:59:59-23:59", "1969-12-31", "9" * 400 + "w", "99999w"]


def text(chance):
    return "".join(chance.choices(TEXTS, k=chance.choice([1, 1, 1, 2])))


def value(chance, depth=3):
    """Anything that Python's `json` writes."""
    match chance.randrange(7 if depth else 4):
        case 0:
            return chance.choice([None, True, False])
        case 1:
            return chance.choice(NUMBERS)
        case 2 | 3:
            return text(chance)
        case 4:
            return [value(chance, depth - 1) for _ in range(chance.randrange(3))]
        case 5:
            return {text(chance): value(chance, depth - 1) for _ in range(chance.randrange(3))}
    nested = value(chance, 0)
    for _ in range(chance.choice([1, 30, 120])):
        nested = chance.choice([[nested], {"a": nested}])
    return nested


def damaged(chance, data):
    """With a piece cut out, repeated or replaced."""
    start, end = sorted(chance.randint(0, len(data)) for _ in range(2))
    middle = chance.choice([b"", data[start:end] * 2, chance.randbytes(3) + data[start + 3 : end]])
    return data[:start] + middle + data[end:]
