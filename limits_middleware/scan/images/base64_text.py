"""Base64 as people send it: as a ``data:`` URL, in lines, URL-safe, or without padding."""

import re
import string
from binascii import a2b_base64
from urllib.parse import unquote_to_bytes

from limits_middleware.scan.images.kinds import HEAD_BYTES, kind_of
from limits_middleware.scan.images.probe import Probe
from limits_middleware.scan.images.walks import Unclear

PREFIX_BYTES = 512
"""How much of a text it takes to tell where its base64 starts."""

_LINK = re.compile(rb"(?:https?|gs|s3|oss)://", re.IGNORECASE)
_DATA_URL = re.compile(rb"data:[^,]*+,", re.IGNORECASE)
_A_MEDIA_TYPE = re.compile(rb"data:(?:[\w.+-]++/[\w.+-]++)?(?:;[^,]*+)?,", re.IGNORECASE)
_FILLER = b" \t\r\n="
_STANDARD = (string.ascii_letters + string.digits + "+/").encode()
_NOT_STANDARD = bytes(set(range(256)) - set(_STANDARD))
_NOT_BASE64 = _NOT_STANDARD.translate(None, b"-_")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_FIRST_SLICE = 512
_LARGEST_SLICE = 32 * 1024
_HEAD_CHARS = 44  # enough for HEAD_BYTES


def is_link(start: bytes) -> bool:
    return _LINK.match(start) is not None


def prefix_of(start: bytes) -> tuple[int, bool]:
    """The length of a ``data:`` prefix, and whether what follows is base64."""
    found = _DATA_URL.match(start[:PREFIX_BYTES])
    if found:
        # Prose can start with "Data: May 5, ...". What follows is read as base64, to be safe.
        escaped = unquote_to_bytes(start[found.end() :][: 3 * HEAD_BYTES])
        is_prose = not _A_MEDIA_TYPE.fullmatch(found[0]) and kind_of(escaped) is None
        return found.end(), is_prose or b";base64" in found[0].lower()
    is_endless = (
        start[:5].lower() == b"data:"
        and len(start) >= PREFIX_BYTES
        and b" " not in start[:PREFIX_BYTES]
    )
    return 0, not is_endless and kind_of(start[:HEAD_BYTES]) is None


def has_frames(prefix: bytes) -> bool:
    """vLLM takes a video as a ``data:`` URL of JPEG images, with commas between them."""
    return b"video/jpeg" in prefix.lower()


def without_filler(text: bytes) -> bytes:
    # Looking first is several times quicker than copying.
    return text.translate(None, _FILLER) if any(byte in text for byte in _FILLER) else text


class Decoding:
    """Decodes text for a probe, as far as the probe needs. It raises Unclear.

    Like Python's decoders it steps over other characters. They differ on ``-`` and ``_``, which
    one of them reads and the other drops, so an image must be the same image to both.
    """

    _pending = _spare = _standard_head = b""
    _slice = _FIRST_SLICE
    _has_standard = _has_url_safe = False

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    @property
    def done(self) -> bool:
        return self._probe.done and len(self._standard_head) == _HEAD_CHARS

    def feed(self, text: bytes, *, final: bool = False) -> None:
        # Slices have fixed lengths, so that what is read doesn't depend on the body's chunking.
        text = self._pending + text
        at = 0
        while len(text) - at >= self._slice and not self.done:
            self._decode(text[at : at + self._slice], final=False)
            at = at + self._slice
            self._slice = min(2 * self._slice, _LARGEST_SLICE)
        self._pending = b"" if self.done else text[at:]
        if final and not self.done:
            self._decode(self._pending, final=True)

    def _decode(self, text: bytes, *, final: bool) -> None:
        self._has_standard = self._has_standard or b"+" in text or b"/" in text
        self._has_url_safe = self._has_url_safe or b"-" in text or b"_" in text
        if len(self._standard_head) < _HEAD_CHARS:
            self._standard_head = (self._standard_head + text.translate(None, _NOT_STANDARD))[
                :_HEAD_CHARS
            ]
        chars = self._spare + text.translate(_FROM_URL_SAFE, _NOT_BASE64)
        whole = len(chars) if final else len(chars) - len(chars) % 4
        self._spare = chars[whole:]
        if not self._probe.done:
            self._probe.feed(_decoded(chars[:whole]), final=final)
        if self._has_url_safe:
            is_other_image = kind_of(_decoded(self._standard_head)) not in (None, self._probe.kind)
            if self._probe.kind:
                is_ambiguous = is_other_image or self._has_standard
            else:
                is_ambiguous = is_other_image and self._probe.done
            if is_ambiguous:
                raise Unclear


def _decoded(chars: bytes) -> bytes:
    return a2b_base64((chars[:-1] if len(chars) % 4 == 1 else chars) + b"==")
