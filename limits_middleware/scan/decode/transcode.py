"""UTF-16 and UTF-32 to UTF-8, detected from the first bytes as ``json.loads`` does."""

import codecs
import json
from typing import NamedTuple

from limits_middleware.scan.problems import malformed

_BYTE_ORDERS = {
    "utf-16": {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"},
    "utf-32": {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"},
}
_CONTINUING = bytes(range(0x80, 0xC0))
_BELOW_FOUR_BYTES = bytes(range(0xF0))


class SentAs(NamedTuple):
    """The encoding of a body that is now UTF-8, to count its bytes as they were sent."""

    unit: int = 1
    """The bytes of a code unit: 2 for UTF-16, and 4 for UTF-32."""
    bom: int = 0
    """The bytes of a BOM that was taken off."""

    def size(self, utf8: bytes) -> int:
        if self.unit == 1:
            return len(utf8)
        pairs = len(utf8.translate(None, _BELOW_FOUR_BYTES)) if self.unit == 2 else 0
        return self.unit * (len(utf8.translate(None, _CONTINUING)) + pairs)


AS_UTF8 = SentAs()


class Transcoder:
    """``feed`` returns the text up to any damage. Deal with that text, then call ``check``."""

    __slots__ = ("_decoder", "_head", "damaged", "encoding", "sent_as")

    def __init__(self) -> None:
        self.encoding = ""  # until it is known
        self.damaged = False
        self.sent_as = AS_UTF8
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None

    @property
    def active(self) -> bool:
        return self._decoder is not None

    @property
    def is_utf8(self) -> bool:
        return self.encoding.startswith("utf-8")

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        if not self.encoding:
            data = self._head + data
            plainly_utf8 = len(data) > 1 and data[:1].isascii() and 0 not in data[:2]
            if not (plainly_utf8 or final or len(data) >= 4):
                self._head = data
                return b""
            self.encoding = "utf-8" if plainly_utf8 else json.detect_encoding(data)
            size = len(data)
            for bom, encoding in _BYTE_ORDERS.get(self.encoding, {}).items():
                if data.startswith(bom):
                    data = data[len(bom) :]
                    self.encoding = encoding
                    break
            if not self.is_utf8:
                self.sent_as = SentAs(2 if "16" in self.encoding else 4, size - len(data))
                self._decoder = codecs.getincrementaldecoder(self.encoding)("surrogatepass")
        if self._decoder is None:
            return data
        try:
            return self._decoder.decode(data, final).encode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            text = error.object[: error.start].decode(self.encoding, "surrogatepass")
            self.damaged = True
            return text.encode("utf-8", "surrogatepass")

    def check(self) -> None:
        if self.damaged:
            raise malformed(f"The body starts as {self.encoding.upper()}, but is not valid in it.")


class BomSkipper:
    """Takes a UTF-8 BOM off the front of a stream, however it is split."""

    __slots__ = ("decided", "found", "start")

    def __init__(self, *, decided: bool = False) -> None:
        self.decided = decided  # whether it is known how the stream starts
        self.start = self.found = b""

    def skip(self, data: bytes, *, final: bool = False) -> bytes:
        if self.decided:
            return data
        data = self.start = self.start + data
        self.decided = final or not codecs.BOM_UTF8[:-1].startswith(data)
        if not self.decided:
            return b""
        self.start = b""
        self.found = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        return data.removeprefix(codecs.BOM_UTF8)
