"""Content codings, undone in bounded steps: a bomb is never inflated further than asked."""

import sys
import zlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from limits_middleware.refusal import LimitExceeded, past
from limits_middleware.scan.problems import malformed, unreadable_encoding

_KIB = 2**10
_MIB = 2**20
_INPUT_STEP = 8 * _KIB  # a decoder copies the input that it leaves over, after each step
_TINY_MEMBER = 64  # bytes, inflated
_NO_CODING = (b"", b"identity", b"utf-8")  # Some clients give their charset as a coding.
_GZIP_MAGIC = b"\x1f\x8b"
_ZLIB_METHOD_BITS = 0x0F
_ZLIB_CHECK = 31
_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_ZSTD_WINDOW_BITS = 23  # 8 MiB: what RFC 9659 allows in HTTP
_ZSTD_BUFFERS = 512 * _KIB  # its tables, and the block that it works ahead on
_BROTLI_TABLES = 3 * _MIB  # the most Huffman tables that one block can declare


class OutOfBounds(LimitExceeded):
    """The body really is compressed, but can't be inspected. Even a lenient format refuses it."""


class Inflater:
    """``feed`` yields pieces of about ``step()`` bytes at most, and raises LimitExceeded."""

    name = ""

    def __init__(self, step: Callable[[], int], max_tiny_members: int) -> None:
        self._step = step
        self._max_tiny_members = max_tiny_members
        self._complete = False
        self._errors: tuple[type[Exception], ...] = (zlib.error,)
        self._decoder: Any = None
        self._member_size = self._tiny_members = 0

    def memory(self, first_byte: int, inflated: int) -> int:
        """The most that the decoder will take for its next piece, given how the stream starts."""
        raise NotImplementedError

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            for start in range(0, len(data), _INPUT_STEP):
                for piece in self._inflate(data[start : start + _INPUT_STEP]):
                    self._member_size += len(piece)
                    yield piece
        except self._errors as error:
            if "too much memory" in str(error):
                too_wide = malformed(f"The {self.name} stream needs a window over 8 MiB.")
                raise OutOfBounds(too_wide.refusal) from None
            raise malformed(f"The {self.name} stream is corrupt.") from None

    def finish(self) -> None:
        if not self._complete:
            raise malformed(f"The {self.name} stream is cut short.")

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        raise NotImplementedError

    def _end_member(self) -> bytes:
        """One of the joined streams has ended. Returns the input that follows it."""
        rest: bytes = self._decoder.unused_data
        self._tiny_members += self._member_size < _TINY_MEMBER
        if self._tiny_members > self._max_tiny_members:
            raise OutOfBounds(past("max_tiny_members", self._max_tiny_members))
        self._decoder = None
        self._complete = True
        self._member_size = 0
        return rest


class _Gzip(Inflater):
    """Like many apps, it takes gzip and zlib wrappers alike, whichever the header names."""

    name = "gzip"
    _unwrapped_bits = 16 + zlib.MAX_WBITS  # so that anything else is an error
    _head = b""

    def memory(self, first_byte: int, inflated: int) -> int:
        return 96 * _KIB  # its window and tables, and our copy of them

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._decoder is None:
                # Tape tools pad the end with zeros, which gzip itself steps over.
                data = self._head + (data.lstrip(b"\0") if self._complete else data)
                self._complete = self._complete and not data
                self._head = data if len(data) < len(_GZIP_MAGIC) else b""
                if len(data) < len(_GZIP_MAGIC):
                    return
                self._decoder = zlib.decompressobj(self._window_bits(data))
            before = self._decoder.copy()
            step = self._step()
            try:
                piece = self._decoder.decompress(data, step)
            except zlib.error:
                # That call's output is lost. Recover it: it may cross a cap before the damage.
                for at in range(len(data)):
                    yield before.decompress(data[at : at + 1])
                raise
            yield piece
            if self._decoder.eof:
                data = self._end_member()
            elif not (data := self._decoder.unconsumed_tail) and len(piece) < step:
                return

    def _window_bits(self, head: bytes) -> int:
        is_deflated = head[0] & _ZLIB_METHOD_BITS == zlib.DEFLATED
        if is_deflated and int.from_bytes(head[:2]) % _ZLIB_CHECK == 0:
            return zlib.MAX_WBITS
        return _Gzip._unwrapped_bits if head.startswith(_GZIP_MAGIC) else self._unwrapped_bits


class _Deflate(_Gzip):
    name = "deflate"
    _unwrapped_bits = -zlib.MAX_WBITS  # the standard asks for a wrapper; some clients leave it out


class _Zstd(Inflater):
    name = "zstd"

    def __init__(self, step: Callable[[], int], max_tiny_members: int) -> None:
        super().__init__(step, max_tiny_members)
        self._zstd = import_module(_ZSTD_MODULE)
        self._errors = (self._zstd.ZstdError,)

    def memory(self, first_byte: int, inflated: int) -> int:
        # It fills its window only as it goes.
        return _ZSTD_BUFFERS + min(inflated, 1 << _ZSTD_WINDOW_BITS)

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while data or (self._decoder is not None and not self._decoder.needs_input):
            if self._decoder is None:
                options = {self._zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
                self._decoder = self._zstd.ZstdDecompressor(options=options)
                self._complete = False
            yield self._decoder.decompress(data, self._step())
            data = self._end_member() if self._decoder.eof else b""


class _Brotli(Inflater):
    name = "br"

    def __init__(self, step: Callable[[], int], max_tiny_members: int) -> None:
        super().__init__(step, max_tiny_members)
        brotli = import_module("brotli")
        self._decoder = brotli.Decompressor()
        self._errors = (brotli.error,)
        if not hasattr(self._decoder, "can_accept_more_data"):
            raise ImportError("before 1.2, brotli can't bound its output")

    def memory(self, first_byte: int, inflated: int) -> int:
        # It may fill its whole window before it gives us anything. RFC 7932, section 9.1, codes
        # windows of 18 to 24 bits in the first four bits; all others have 17 bits at most.
        is_coded = first_byte & 1
        excess = first_byte >> 1 & 0b111
        return _BROTLI_TABLES + (1 << (17 + excess if is_coded else 17))

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while True:
            piece = self._decoder.process(data, output_buffer_limit=self._step())
            self._complete = self._decoder.is_finished()
            yield piece
            if self._complete or (not piece and self._decoder.can_accept_more_data()):
                return
            data = b""


_INFLATERS = {
    b"gzip": _Gzip,
    b"x-gzip": _Gzip,
    b"deflate": _Deflate,
    b"zstd": _Zstd,
    b"br": _Brotli,
}


def names_a_known_coding(header: bytes) -> bool:
    """Apps often test for no more than this before they inflate a body."""
    return any(name in header.lower() for name in _INFLATERS)


def inflater_for(header: bytes, step: Callable[[], int], max_tiny_members: int) -> Inflater | None:
    """None for an uncompressed body. Raises LimitExceeded (415) for what we can't undo."""
    codings = [coding.strip() for coding in header.lower().split(b",")]
    codings = [coding for coding in codings if coding not in _NO_CODING]
    if not codings:
        return None
    if len(codings) > 1:
        cause = "The body has more than one Content-Encoding."
    elif codings[0] not in _INFLATERS:
        cause = "The body's Content-Encoding is not supported."
    else:
        try:
            return _INFLATERS[codings[0]](step, max_tiny_members)
        except ImportError:
            cause = f"This Content-Encoding needs limits-middleware[{codings[0].decode()}]."
    advice = "Send it plain, or with gzip or deflate."
    raise unreadable_encoding(f"{cause} {advice}", ("accept-encoding", "gzip, deflate"))
