import gzip
import sys
import tracemalloc
import zlib

import brotli
import pytest

from limits_middleware import Policy, Rule
from tests.support.codings import zstd
from tests.support.harness import dumps, passes, refused, route, send, verdict

CODINGS = [
    ("gzip", gzip.compress),
    ("X-GZip, identity", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("zstd", zstd.compress),
    ("br", lambda data: brotli.compress(data, quality=1)),
]
every_coding = pytest.mark.parametrize(("coding", "compress"), CODINGS)
NAMED = route(fields={"t": Rule(max_bytes=200_000)})


@every_coding
def test_a_named_format_inflates_and_auto_passes_the_original(coding, compress):
    body, headers = dumps({"t": "x" * 200_000}), {"content-encoding": coding}
    assert verdict(NAMED, compress(body), headers=headers) == body
    assert send(NAMED, compress(body), headers=headers)[1].headers == {
        "content-length": str(len(body))
    }
    assert passes(Policy(), compress(body), headers=headers)
    assert send(Policy(), compress(body), headers=headers)[1].headers["content-encoding"] == coding
    assert refused(NAMED, compress(dumps({"t": "x" * 200_001})), headers=headers)[1] == "max_bytes"
    assert refused(Policy(), compress(b"[" * 129), headers=headers)[1] == "max_depth"
    assert (
        verdict(NAMED, compress(b""), headers=headers)
        == verdict(NAMED, b"", headers=headers)
        == b""
    )


@every_coding
@pytest.mark.parametrize("format", ["auto", "json"])
def test_inflated_bytes_count(coding, compress, format):
    policy, headers = Policy(max_body=1024, format=format), {"content-encoding": coding}
    assert not isinstance(verdict(policy, compress(b"1".rjust(1024)), headers=headers), dict)
    assert refused(policy, compress(b"1".rjust(1025)), headers=headers) == (413, "max_body", None)


@every_coding
def test_a_bomb_is_inflated_little_past_the_cap(coding, compress):
    bomb, policy = compress(b" " * 50_000_000), Policy(max_body=100_000)
    tracemalloc.start()
    answer, _ = send(policy, bomb, headers={"content-encoding": coding})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answer.json["detail"].startswith("The inflated body")
    assert peak < 1_500_000


@every_coding
def test_a_damaged_stream_is_400_or_left_to_the_app(coding, compress):
    whole, headers = compress(dumps({"t": "some text " * 9})), {"content-encoding": coding}
    for body in (whole[:-1], whole[:1], whole + b"junk", b"\xff" * 20):
        assert refused(NAMED, body, headers=headers) == (400, "malformed", None)
        assert passes(Policy(), body, headers=headers)


@pytest.mark.parametrize(("coding", "compress"), CODINGS[:5])
def test_joined_members_all_count(coding, compress):
    body, headers = (
        compress(b'{"t":"12') + compress(b"") + compress(b'345"}'),
        {"content-encoding": coding},
    )
    assert verdict(NAMED, body, headers=headers) == b'{"t":"12345"}'
    assert refused(route(fields={"t": Rule(max_bytes=4)}), body, headers=headers)[1] == "max_bytes"


def test_a_cap_that_is_crossed_before_the_damage_decides():
    body = gzip.compress(b"[" * 200)[:-8] + b"\0" * 8
    assert (
        refused(
            NAMED.merge(route(fields={"$": Rule()})), body, headers={"content-encoding": "gzip"}
        )[1]
        == "max_depth"
    )


def test_a_zstd_window_is_bounded():
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 27})
    body = compressor.compress(b"{}") + compressor.flush()
    assert "window" in verdict(NAMED, body, headers={"content-encoding": "zstd"})["detail"]


@pytest.mark.parametrize("codings", [["compress"], ["gzip, gzip"], ["gzip", "br"]])
def test_an_unknown_or_stacked_encoding(codings):
    headers = [("content-encoding", coding) for coding in codings]
    assert refused(NAMED, b"{}", headers=headers) == (415, "encoding", None)
    assert passes(Policy(), b"{}", headers=headers)
    assert refused(Policy(max_body=1), b"{}", headers=headers)[1] == "max_body"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "brotli", None)
    problem = verdict(NAMED, brotli.compress(b"{}"), headers={"content-encoding": "br"})
    assert (problem["status"], "limits-middleware[br]" in problem["detail"]) == (415, True)
