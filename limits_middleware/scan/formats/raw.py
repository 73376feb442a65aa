"""``raw``: count the bytes, and touch nothing."""

from limits_middleware.scan.plan import Format, Reader

FORMAT = Format(
    lambda *_: Reader(),
    media_type=b"application/octet-stream",
    strict=False,
    inflates=False,
    transcodes=False,
)
