"""Seeded random documents and rules, small enough that caps are often just met or just missed."""

from limits_middleware import Rule

KEYS = {
    "a": ['"a"', r'"\u0061"'],
    "b": ['"b"'],
    "😀": ['"😀"', r'"\ud83d\ude00"'],
    "long": ['"long"'],
}
UNITS = [
    *("a", "plain text of some length, to reach the vector loops " * 2, " ", "[", "é", "あ", "😀"),
    *(r"\n", r"\"", r"\\", r"\/", r"\u0000", r"\u00e9", r"\u3042", r"\ud83d", r"\uDE00", "\x7f"),
    *(r"\ud83d\ude00", "\u0800", r"\u0022", "あいうえお"),
]
WORDS = ["0", "-0", "12", "-1.5", "1e5", "2.50E-3", "123456789", "true", "false", "null", "NaN"]
WORDS += ["Infinity", "-Infinity"]
OPTIONS = {"max_bytes": 12, "max_chars": 6, "max_json_bytes": 60, "max_total_bytes": 20}
OPTIONS |= {"max_items": 4, "max_count": 4}
DAMAGE = [
    b'"',
    b"\\",
    b",",
    b"]",
    b"}",
    b":",
    b"\xff",
    b"\xe3",
    b"\x80",
    b"\0",
    b"\n",
    b"-",
    b"e",
    b"",
]
DAMAGE += [b"\xed\xa0\x80", b"\xc0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80", b"\\u12", b".", b" "]


def text(rng, depth=0):
    def space():
        return rng.choice(["", "", "", " ", "\r\n\t "])

    kind = rng.randrange(4) if 0 < depth < 4 else rng.randrange(2) + 2 * (depth == 0)
    if kind == 0:
        return rng.choice(WORDS)
    if kind == 1:
        return '"' + "".join(rng.choices(UNITS, k=rng.randrange(5))) + '"'
    items = [space() + text(rng, depth + 1) + space() for _ in range(rng.randrange(5))]
    if kind == 2:
        return "[" + ",".join(items) + space() + "]"
    keys = (rng.choice(rng.choice(list(KEYS.values()))) for _ in items)
    return (
        "{" + ",".join(f"{space()}{k}{space()}:{v}" for k, v in zip(keys, items, strict=True)) + "}"
    )


def document(rng):
    return text(rng).encode()


def damaged(rng, body):
    at = rng.randrange(len(body) + 1)
    return (
        body[:at]
        + rng.choice(DAMAGE)
        + (b"" if rng.random() < 0.1 else body[at + rng.randrange(2) :])
    )


def rules(rng):
    """Options by a tuple of steps. Most paths are left open to any shape, so caps get a say."""
    chosen = {}
    for _ in range(rng.randrange(1, 5)):
        steps = tuple(rng.choices([*KEYS, "*", "*", "*", "[*]", "[*]", "[*]"], k=rng.randrange(4)))
        names = rng.sample(list(OPTIONS), rng.randrange(3))
        chosen[steps] = {name: rng.randrange(OPTIONS[name]) for name in names}
        if rng.random() < 0.85:
            for length in range(len(steps) + 1):
                chosen.setdefault(steps[:length], {}).setdefault(
                    "max_json_bytes", rng.randrange(2000)
                )
    return chosen


def settings(rng):
    tight = {"max_depth": 4, "max_values": 30, "max_number_chars": 9, "max_key_bytes": 5}
    return {
        key: rng.randrange(1, most + 1) if rng.random() < 0.1 else 1000
        for key, most in tight.items()
    }


def fields(chosen):
    return {".".join(steps) or "$": Rule(**options) for steps, options in chosen.items()}
