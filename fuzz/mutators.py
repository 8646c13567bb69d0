"""Changes that keep an input well-formed, as random bytes seldom get past the syntax."""

import io
import json
import pickle
import pickletools
import zipfile
from itertools import pairwise

ODD = [None, True, -1, 0, 1, 2, 3, 2**31, 2**62, 10**30, 1.5, float("nan"), "", "x", ".", "../x"]
ODD += [[], {}, [0], [[]], [None], {"x": None}, (), (0,), (1, 2**40), b"x"]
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
    root = [json.loads(data)]
    holder, key = root, 0
    while isinstance(inner := holder[key], (dict, list)) and inner and chance.random() < 0.85:
        holder, key = (
            inner,
            chance.choice(list(inner if isinstance(inner, dict) else range(len(inner)))),
        )
    holder[key] = chance.choice(ODD[:-1])
    return json.dumps(root[0]).encode()


def in_zip(data, chance):
    out = io.BytesIO()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
            for name in old.namelist():
                content = old.read(name)
                new.writestr(name, in_pickle(content, chance) if name.endswith(".pkl") else content)
    except Exception as error:
        raise ValueError from error
    return out.getvalue()


def in_legacy(data, chance):
    stream = io.BytesIO(data)
    for _ in range(chance.choice([3, 3, 3, 4])):
        list(pickletools.genops(stream))
    return in_pickle(data, chance, stream.tell())


def in_header(data, chance):
    header, _, values = data[1:].partition(b"\0")
    return b"\1" + in_json(header, chance) + b"\0" + values


STRUCTURED = {
    "safetensors": in_header,
    "torch_zip": in_zip,
    "torch_legacy": in_legacy,
    "training_pickles": lambda data, chance: in_pickle(data, chance, 1),
    "json_files": lambda data, chance: data[:1] + in_json(data[1:], chance),
}
