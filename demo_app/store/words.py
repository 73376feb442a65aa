"""Text as the full-text index has it.

SQLite's tokenizer finds words between spaces, by the tables of Unicode 6.1. So newer symbols become
spaces here, and in the scripts that join their words, each character is made a token of its own.
A word is then found as a phrase of its characters.
"""

import re
import unicodedata
from functools import lru_cache

HAN_AND_HANGUL = "\u3005\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af"
KANA = "\u3041-\u30ff"
THAI_AND_ITS_KIN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_JOINED = re.compile(f"[{HAN_AND_HANGUL}{KANA}{THAI_AND_ITS_KIN}]")
_OF_ANOTHER_WIDTH = re.compile("[\uff01-\uff9f]{1,200}")  # wide ASCII, and narrow kana
# Vowel points that Hebrew and Arabic mostly leave out, joiners, and the marks of emoji.
_OPTIONAL = re.compile("[\u0591-\u05bd\u064b-\u065f\u0670\u200c\u200d\u20e3\ufe00-\ufe0f]")


def plain(text: str) -> str:
    """Outside ASCII, only letters, digits and their marks are left."""
    return text if text.isascii() else "".join(map(_plain, _normal(text)))


def for_the_index(text: str) -> str:
    return text if text.isascii() else "".join(map(_token, _normal(text)))


def _normal(text: str) -> str:
    # In pieces, since putting a run of marks in order takes quadratic time.
    text = _OF_ANOTHER_WIDTH.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    pieces = re.findall(r".{1,200}(?:\s|\Z)|.{1,200}", text, re.DOTALL)
    return "".join(unicodedata.normalize("NFC", piece) for piece in pieces)


@lru_cache(maxsize=16_384)
def _plain(character: str) -> str:
    if _OPTIONAL.match(character):
        return ""
    return character if character.isascii() or unicodedata.category(character)[0] in "LNM" else " "


@lru_cache(maxsize=16_384)
def _token(character: str) -> str:
    kept = _plain(character)
    return f" {kept} " if _JOINED.match(kept) else kept
