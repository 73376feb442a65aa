"""UTF-16 and UTF-32 to UTF-8, detected from the first bytes as ``json.loads`` does."""

import codecs
import json

_BYTE_ORDERS = {
    "utf-16": {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"},
    "utf-32": {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"},
}
# Stands in for what can't be decoded: malformed wherever it lands, even inside an escape.
_NOT_UTF8 = b"\xff" * 6


class Transcoder:
    __slots__ = ("_decoder", "_head", "encoding")

    def __init__(self) -> None:
        self.encoding = ""  # until it is known
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None

    @property
    def active(self) -> bool:
        return self._decoder is not None

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        if not self.encoding:
            data = self._head + data
            plainly_utf8 = len(data) > 1 and 0 < data[0] < 0x80 and data[1]
            if not (plainly_utf8 or final or len(data) >= 4):
                self._head = data
                return b""
            self.encoding = "utf-8" if plainly_utf8 else json.detect_encoding(data)
            for bom, encoding in _BYTE_ORDERS.get(self.encoding, {}).items():
                if data.startswith(bom):
                    data, self.encoding = data[len(bom) :], encoding
                    break
            if not self.encoding.startswith("utf-8"):
                self._decoder = codecs.getincrementaldecoder(self.encoding)("surrogatepass")
        if self._decoder is None:
            return data
        try:
            return self._decoder.decode(data, final).encode("utf-8", "surrogatepass")
        except UnicodeDecodeError as error:
            text = error.object[: error.start].decode(self.encoding, "surrogatepass")
            return text.encode("utf-8", "surrogatepass") + _NOT_UTF8
