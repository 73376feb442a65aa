"""Content codings, undone in bounded steps: a bomb is never inflated further than asked."""

import sys
import zlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from limits_middleware.scan.problems import malformed, unreadable_encoding

_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_ZSTD_WINDOW_BITS = 23  # 8 MiB: what RFC 9659 allows in HTTP
_INPUT_STEP = 8192  # a decoder copies the input that it leaves over, after each step


class Inflater:
    """``feed`` yields pieces of about ``step()`` bytes at most, and raises LimitExceeded."""

    name = ""
    window = 0
    """The most that the decoder keeps of its own output."""

    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self._complete = False
        self._errors: tuple[type[Exception], ...] = (zlib.error,)

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            for start in range(0, len(data), _INPUT_STEP):
                yield from self._inflate(data[start : start + _INPUT_STEP])
        except self._errors as error:
            cause = "needs a window over 8 MiB" if "too much memory" in str(error) else "is corrupt"
            raise malformed(f"The {self.name} stream {cause}.") from None

    def finish(self) -> None:
        if not self._complete:
            raise malformed(f"The {self.name} stream is cut short.")

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        raise NotImplementedError


class _Gzip(Inflater):
    name = "gzip"
    _decoder: Any = None
    _head = b""

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while True:
            if self._decoder is None:
                # Tape tools pad the end with zeros, which gzip itself steps over.
                data = self._head + (data.lstrip(b"\0") if self._complete else data)
                self._complete &= not data
                self._head = data if len(data) < 2 else b""
                if len(data) < 2:
                    return
                self._decoder = zlib.decompressobj(self._window_bits(data))
            before, step = self._decoder.copy(), self._step()
            try:
                piece = self._decoder.decompress(data, step)
            except zlib.error:
                # That call's output is lost. Recover it: it may cross a cap before the damage.
                for at in range(len(data)):
                    yield before.decompress(data[at : at + 1])
                raise
            yield piece
            if self._decoder.eof:
                data, self._decoder, self._complete = self._decoder.unused_data, None, True
            elif not (data := self._decoder.unconsumed_tail) and len(piece) < step:
                return

    def _window_bits(self, head: bytes) -> int:
        return 16 + zlib.MAX_WBITS


class _Deflate(_Gzip):
    name = "deflate"

    def _window_bits(self, head: bytes) -> int:
        # The standard asks for a zlib wrapper; some clients leave it out.
        wrapped = head[0] & 0x0F == zlib.DEFLATED and int.from_bytes(head[:2]) % 31 == 0
        return zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS


class _Zstd(Inflater):
    name = "zstd"
    window = 1 << _ZSTD_WINDOW_BITS
    _decoder: Any = None

    def __init__(self, step: Callable[[], int]) -> None:
        super().__init__(step)
        self._zstd = import_module(_ZSTD_MODULE)
        self._errors = (self._zstd.ZstdError,)

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while data or (self._decoder is not None and not self._decoder.needs_input):
            if self._decoder is None:
                options = {self._zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
                self._decoder = self._zstd.ZstdDecompressor(options=options)
            yield self._decoder.decompress(data, self._step())
            data, self._complete = b"", self._decoder.eof
            if self._complete:
                data, self._decoder = self._decoder.unused_data, None


class _Brotli(Inflater):
    name = "br"
    window = 1 << 24  # the format's own bound

    def __init__(self, step: Callable[[], int]) -> None:
        super().__init__(step)
        brotli = import_module("brotli")
        self._decoder, self._errors = brotli.Decompressor(), (brotli.error,)
        if not hasattr(self._decoder, "can_accept_more_data"):
            raise ImportError("before 1.2, brotli can't bound its output")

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


def inflater_for(header: bytes, step: Callable[[], int]) -> Inflater | None:
    """None for an uncompressed body. Raises LimitExceeded (415) for what we can't undo."""
    if not header:
        return None
    codings = [coding.strip() for coding in header.lower().split(b",")]
    codings = [coding for coding in codings if coding not in (b"", b"identity")]
    if not codings:
        return None
    advice = "Send it plain, or with gzip or deflate."
    if len(codings) > 1:
        raise unreadable_encoding(f"The body has more than one Content-Encoding. {advice}")
    if codings[0] not in _INFLATERS:
        raise unreadable_encoding(f"The body's Content-Encoding is not supported. {advice}")
    try:
        return _INFLATERS[codings[0]](step)
    except ImportError:
        extra = f"limits-middleware[{codings[0].decode()}]"
        raise unreadable_encoding(f"This Content-Encoding needs {extra}. {advice}") from None
