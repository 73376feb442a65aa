"""Compression bombs, and a huge JSON Lines body, on uvicorn with the default settings."""

import sys
from importlib import import_module

import brotli

from benchmarks.report import MIB, mib, table
from benchmarks.traffic import guarded, measure
from limits_middleware.load.payloads import Payload, Repeat, gzipped, size_of, stream, string
from limits_middleware.load.scenario import Scenario

GIB_OF_JSON: Payload = (b"[", string(1024 * MIB - 4), b"]")
RECORD = b'{"fact":"%b"}\n' % (b"x" * 1012)
HALF = Repeat(RECORD, 150 * MIB // len(RECORD))


def bombs() -> dict[bytes, Payload]:
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    with_zstd = zstd.ZstdCompressor()
    with_brotli = brotli.Compressor(quality=4)
    return {
        b"gzip": gzipped(GIB_OF_JSON),
        b"zstd": b"".join([*map(with_zstd.compress, stream(GIB_OF_JSON)), with_zstd.flush()]),
        b"br": b"".join([*map(with_brotli.process, stream(GIB_OF_JSON)), with_brotli.finish()]),
    }


def main() -> None:
    cases = [
        (
            f"{name.decode()} holding 1 GiB",
            Scenario("", "POST", "/compressed", bomb, encoding=name),
        )
        for name, bomb in bombs().items()
    ]
    lines = Scenario("", "POST", "/lines", (HALF, string(200 * MIB), b"\n", HALF))
    rows = []
    for name, scenario in [
        *cases,
        ("JSON Lines with a 200 MiB line, skipped and read in batches", lines),
    ]:
        with guarded("ours") as server:
            result = measure(server, scenario)
        [outcome] = result.outcomes
        rows.append(
            [name, f"{size_of(scenario.body) / 1024:,.0f}", outcome.status, mib(result.growth)]
        )
    table("Formats", ["Body", "KiB sent", "Status", "RSS growth, MiB"], rows)
