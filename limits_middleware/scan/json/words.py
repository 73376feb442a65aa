"""Numbers and literals ("words"): a pattern for whole ones, an automaton for split ones."""

import re

WHOLE_WORD = re.compile(
    rb"(?:(-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d++)?)|true|false|null)(?=[ \t\r\n,\]}])"
)

_DIGITS = "0123456789"
_NUMBER = {
    "": {"-": "-", "0": "zero", _DIGITS[1:]: "int"},
    "-": {"0": "zero", _DIGITS[1:]: "int"},
    "zero": {".": "point", "eE": "e"},
    "int": {_DIGITS: "int", ".": "point", "eE": "e"},
    "point": {_DIGITS: "decimals"},
    "decimals": {_DIGITS: "decimals", "eE": "e"},
    "e": {"+-": "e sign", _DIGITS: "exponent"},
    "e sign": {_DIGITS: "exponent"},
    "exponent": {_DIGITS: "exponent"},
}
_LITERALS = ("true", "false", "null", "NaN", "Infinity", "-Infinity")

NUMERIC = frozenset(_NUMBER)
COMPLETE = frozenset(("zero", "int", "decimals", "exponent", *_LITERALS))

STEPS: dict[str, dict[int, str]] = {
    state: {ord(char): after for chars, after in steps.items() for char in chars}
    for state, steps in _NUMBER.items()
}
"""From a state and a byte to the next state. A literal's state is what has been read of it."""

for _literal in _LITERALS:
    for _length, _char in enumerate(_literal):
        STEPS.setdefault(_literal[:_length], {})[ord(_char)] = _literal[: _length + 1]
    STEPS[_literal] = {}
