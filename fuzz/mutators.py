"""Changes that keep an input well-formed, as random bytes seldom get past the syntax."""

import io
import json
import pickle
import pickletools
import re
from itertools import pairwise

from fuzz.parts import content_of, with_content

_ODD_TEXT = ["", "x", ".", "../x", "(", "\x1b[2J", "\ud800", "\0", "²", "9" * 5000]
ODD = [None, True, -1, 0, 1, 2, 3, 2**31, 2**62, 10**30, 10**400, 1.5, float("nan"), float("inf")]
ODD += [*_ODD_TEXT, [], {}, [0], [[]], [None], {"x": None}, (), (0,), (1, 2**40), b"x"]
_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE", "NEWTRUE", "NEWFALSE"}
_VALUES |= {"BINUNICODE", "SHORT_BINUNICODE", "BINGET", "LONG_BINGET", "EMPTY_TUPLE"}
_MAKERS = {"REDUCE", "BUILD", "TUPLE", "TUPLE1", "TUPLE2", "SETITEMS", "APPENDS", "BINPERSID"}


def in_pickle(data, chance, start=0):
    """One value becomes an odd one, or another that the pickle has."""
    stream = io.BytesIO(data)
    stream.seek(start)
    codes = list(pickletools.genops(stream))
    spans = [(op.name, at, after[2]) for (op, _, at), after in pairwise(codes)]
    name, at, end = chance.choice([span for span in spans if span[0] in _VALUES | _MAKERS])
    _, other_at, other_end = chance.choice([span for span in spans if span[0] in _VALUES])
    odd = pickletools.optimize(pickle.dumps(chance.choice(ODD), 3))[2:-1]
    value = odd if chance.random() < 0.7 else data[other_at:other_end]
    kept = data[at:end] + pickle.POP if name in _MAKERS else b""
    changed = data[:at] + kept + value + data[end:]
    if spans[1][0] == "FRAME":  # its length is now wrong, and frames are optional
        changed = changed[: spans[1][1]] + changed[spans[1][2] :]
    return changed


def in_json(data, chance):
    """One value, or now and then its key, becomes an odd one or is left out."""
    root = [json.loads(data)]
    holder, key = root, 0
    while isinstance(inner := holder[key], (dict, list)) and inner and chance.random() < 0.85:
        keys = list(inner if isinstance(inner, dict) else range(len(inner)))
        holder, key = inner, chance.choice(keys)
    old, way = holder[key], chance.random()
    if way < 0.25 and isinstance(holder, dict):
        del holder[key]
        holder |= {chance.choice(_ODD_TEXT): old} if way < 0.15 else {}
    elif way < 0.8 and isinstance(old, str) and old.startswith("{"):  # JSON within a string
        holder[key] = in_json(old, chance).decode()
    else:
        holder[key] = chance.choice(ODD[:-1])
    return json.dumps(root[0]).encode()


def in_zip(data, chance):
    try:
        return with_content(data, in_pickle(content_of(data), chance))
    except Exception as error:
        raise ValueError from error


def in_legacy(data, chance):
    stream = io.BytesIO(data)
    for _ in range(chance.choice([3, 3, 3, 4])):
        list(pickletools.genops(stream))
    return in_pickle(data, chance, stream.tell())


def after_first_byte(data, chance):
    change = in_pickle if data[1:2] == b"\x80" else in_json
    return data[:1] + change(data[1:], chance)


def in_text(data, chance):
    """One number becomes an odd one."""
    number = chance.choice(list(re.finditer(rb"\d+", data)))
    odd = chance.choice([b"0", b"1", b"-1", b"", b"9" * 12, b"9" * 400, b"9" * 5000, "²".encode()])
    return data[: number.start()] + odd + data[number.end() :]
