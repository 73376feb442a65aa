"""Text as the full-text index has it.

SQLite's tokenizer finds words between spaces, by the tables of Unicode 6.1, and knows only some
accents. So letters are folded here to what people type, and each emoji becomes a word. In the
scripts that join their words, each character is made a token of its own, and a word is found as a
phrase of its characters.

A change to what ``for_the_index`` gives needs a migration, which indexes the facts again.
"""

import re
import unicodedata
from functools import lru_cache

HAN_AND_HANGUL = "\u3005\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af"
KANA = "\u3041-\u30ff"
THAI_AND_ITS_KIN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_JOINED = re.compile(f"[{HAN_AND_HANGUL}{KANA}{THAI_AND_ITS_KIN}]")
_OF_ANOTHER_WIDTH = re.compile("[\uff01-\uff9f]{1,200}")  # wide ASCII, and narrow kana
# Accents, vowel points that Hebrew and Arabic mostly leave out, joiners, and the marks of emoji.
_ACCENTS = "\u0300-\u036f"
_HEBREW_POINTS = "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"
_ARABIC_POINTS = "\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06dc\u06df-\u06e4\u06ea-\u06ed"
_OPTIONAL = re.compile(f"[{_ACCENTS}{_HEBREW_POINTS}{_ARABIC_POINTS}\u200c\u200d\ufe00-\ufe0f]")
_KEYCAP = re.compile("([0-9#*])\ufe0f?\u20e3")
_EMOJI = re.compile(
    "[\u2139\u231a-\u23ff\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001f3fa\U0001f400-\U0001faff]"
)
_LATIN = re.compile(r"LATIN SMALL (?:LETTER|LIGATURE) (?:DOTLESS )?([A-Z]|AE|OE)(?: WITH .*)?")
_AS_TYPED = {"þ": "th", "ð": "d", "ŋ": "n", "ə": "e", "ё": "е"}


def plain(text: str) -> str:
    """Outside ASCII, only letters, digits, their marks and emoji are left."""
    return text if text.isascii() else "".join(map(_plain, _normal(text)))


def for_the_index(text: str) -> str:
    return text if text.isascii() else "".join(map(_token, _normal(text)))


def _normal(text: str) -> str:
    # In pieces, since putting a run of marks in order takes quadratic time.
    text = _OF_ANOTHER_WIDTH.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    pieces = re.findall(r".{1,200}(?:\s|\Z)|.{1,200}", _KEYCAP.sub(r" \1 ", text), re.DOTALL)
    return "".join(unicodedata.normalize("NFC", piece) for piece in pieces)


@lru_cache(maxsize=16_384)
def _plain(character: str) -> str:
    if _OPTIONAL.match(character):
        return ""
    if _EMOJI.match(character):
        return f" {character} "
    if character.isascii():
        return character
    if unicodedata.category(character)[0] not in "LNM":
        return " "
    if unicodedata.name(character, "").startswith(("LATIN", "GREEK", "MATHEMATICAL")):
        character = _OPTIONAL.sub("", unicodedata.normalize("NFKD", character))
    return "".join(map(_as_typed, character.casefold()))


def _as_typed(letter: str) -> str:
    """Unicode can't take a stroke off a letter, but its name says which letter that is."""
    found = _LATIN.fullmatch(unicodedata.name(letter, ""))
    return found[1].lower() if found else _AS_TYPED.get(letter, letter)


@lru_cache(maxsize=16_384)
def _token(character: str) -> str:
    if _EMOJI.match(character):
        return f" emoji{ord(character)} "
    kept = _plain(character)
    return f" {kept} " if _JOINED.match(kept) else kept
