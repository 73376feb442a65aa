"""What a client might try, to get a body past the guard unread or uncharged."""

import gzip
import random
import sys
import zlib

import brotli
import pytest

from limits_middleware import Policy, Rule
from tests.support.codings import zstd
from tests.support.forms import MULTIPART, URLENCODED, multipart
from tests.support.harness import dumps, passes, refused, route, send, split, verdict

DEEP = b"[" * 200
NOTE = route(format="form", fields={"note": Rule(max_chars=4)})
HIDDEN = b'Content-Disposition: form-data; name="note"\r\n\r\n12345\r\n'
FINE = multipart((b"note", b"1"))
FEW_PARTS = Policy(max_parts=1000)


def cost(body, **options):
    costs = {
        send(Policy(), chunks, **options)[1].scope["limits"].cost
        for chunks in (body, split(body, 997))
    }
    assert len(costs) == 1
    return costs.pop()


@pytest.mark.parametrize("coding", ["x", "gzip", "deflate", "br", "zstd", "gzip, gzip", "identity"])
def test_a_false_coding_does_not_switch_auto_off(coding):
    headers, flood = {"content-encoding": coding}, dumps([[]] * 9000)
    assert refused(Policy(), DEEP, headers=headers)[:2] == (422, "max_depth")
    assert cost(flood, headers=headers) >= cost(flood)
    assert refused(FEW_PARTS, b"a&" * 1001, headers=headers | URLENCODED)[1] == "max_parts"


@pytest.mark.parametrize(
    ("coding", "compress"), [("gzip", zlib.compress), ("deflate", gzip.compress)]
)
def test_the_other_wrapper_is_inflated_too(coding, compress):
    assert refused(Policy(), compress(DEEP), headers={"content-encoding": coding})[1] == "max_depth"


def test_what_is_compressed_and_cannot_be_inspected_is_refused(monkeypatch):
    wide = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 24})
    body = wide.compress(DEEP) + wide.flush()
    assert "window" in verdict(Policy(), body, headers={"content-encoding": "zstd"})["detail"]
    twice, once = gzip.compress(gzip.compress(DEEP)), brotli.compress(DEEP)
    monkeypatch.setitem(sys.modules, "brotli", None)
    for coding, body in (("gzip, gzip", twice), ("gzipped", twice), ("br", once)):
        answer, _ = send(Policy(), body, headers={"content-encoding": coding})
        assert (answer.status, answer.headers["accept-encoding"]) == (415, "gzip, deflate")
    assert passes(Policy(), b"\x05\x10hello", headers={"content-encoding": "snappy"})


def test_a_bare_string_is_scanned():
    text = "x" * 9000 + "😀"
    assert cost(dumps(text, ensure_ascii=False)) > 9 * len(text)
    assert refused(Policy(max_string_bytes=9), dumps(text))[1] == "max_string_bytes"
    assert passes(Policy(), b'"name","age"\r\n"Ada",36\r\n')


@pytest.mark.parametrize("headers", [{}, URLENCODED, MULTIPART])
@pytest.mark.parametrize("frame", [b'421["m",%b]', b"{}\n%b\n", b"\x01\xff\n%b", b"[oops\n%b"])
def test_text_that_cannot_be_read_is_charged_for_its_structure(frame, headers):
    flood = dumps([[]] * 9000)
    assert send(Policy(), frame % flood, headers=headers)[1].scope["limits"].cost > 0.9 * cost(
        flood
    )


def test_binary_data_is_not_charged_as_structure():
    assert cost(b"\x89" + random.Random(0).randbytes(100_000)) < 2.5 * 100_000


def test_a_charset_that_hides_brackets_is_charged_for_them():
    hidden = ("[]," * 9000).encode("cp037")
    assert cost(hidden, headers={"content-type": "application/json; charset=cp037"}) > 30 * len(
        hidden
    )


@pytest.mark.parametrize("start", [b"[=&", b'"&', b"{}&"])
def test_a_form_that_opens_like_json_is_still_a_form(start):
    assert refused(FEW_PARTS, start + b"a&" * 1001, headers=URLENCODED)[1] == "max_parts"


@pytest.mark.parametrize("frame", [b'["%b"]', b"\0%b"])
def test_fields_that_are_admitted_unread_are_charged(frame):
    assert cost(frame % (b"a&" * 9000), headers=URLENCODED) > 100 * 9000


def test_a_doubtful_form_is_still_counted_under_auto():
    body = b"junk\r\n" + multipart(*[(b"a", b"")] * 4)
    assert refused(Policy(max_parts=3), body, headers=MULTIPART)[1] == "max_parts"


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (HIDDEN + FINE, None),
        (FINE + HIDDEN, None),
        (multipart((b"x", b"12345")).replace(b'"x"', b"<note>"), None),
        (multipart((b"<note>", b"12345")), None),
        (multipart((rb"\"note\"", b"12345")), None),
        (multipart((rb'x"; filename="\\"; z="; name=note; ', b"12345")), None),
        (FINE, "multipart/form-data; boundary=edge; boundary*=utf-8''C"),
        (FINE, "multipart/form-data; boundary=C; boundary=edge"),
        (FINE, "multipart/form-data; boundary=edge; charset=utf-16-le"),
        (
            multipart((b"\xef\xbb\xbfnote", b"12345")),
            "multipart/form-data; boundary=edge; charset=utf-8-sig",
        ),
        (multipart((b"%22note%22", b"12345")), None),
        (FINE, "text/plain; boundary=edge"),
        (FINE, "multipart/mixed; boundary=edge"),
        (
            multipart((b"x", b"\r\n--e\r\n" + HIDDEN)).replace(b"edge", b"e=e"),
            "multipart/form-data; boundary=e=e",
        ),
        (b"note=%C3%A9%C3%A9%C3%A9", "application/x-www-form-urlencoded; charset=latin-1"),
        *(
            (b"a", f"a/b; charset{spelled}")
            for spelled in ('="utf 7"', '="utf;7"', "*=''utf-7", "=<U7>")
        ),
    ],
)
def test_a_form_that_some_parser_reads_differently_is_refused(body, content_type):
    headers = {"content-type": content_type} if content_type else MULTIPART
    assert refused(NOTE, body, headers=headers)[0] in (400, 413, 415)


def test_a_format_for_one_kind_of_form():
    rules = {"note": Rule(max_chars=4)}
    only_multipart, only_urlencoded = (
        route(format=f, fields=rules) for f in ("multipart", "urlencoded")
    )
    assert passes(only_multipart, FINE, headers=MULTIPART)
    assert passes(only_urlencoded, b"note=1234", headers=URLENCODED)
    assert refused(only_multipart, b"note=1", headers=URLENCODED)[0] == 415
    assert refused(only_urlencoded, multipart((b"x", b"&note=12345&")), headers=MULTIPART)[0] == 415
    assert refused(only_urlencoded, b"note=12345", headers=URLENCODED) == (
        413,
        "max_chars",
        "/note",
    )


NAMED, TEXT = 'form-data; name="note"', "\r\nContent-Type: text/plain"
CLIENTS = {
    "a browser": ("; boundary=%s", "----WebKitFormBoundary7", f'{NAMED}; filename="a%22é"{TEXT}'),
    "an empty file input": ("; boundary=%s", "5f1c", f'{NAMED}; filename=""'),
    "curl": ("; boundary=%s", "-" * 24 + "d74496d6", NAMED),
    ".NET": ('; boundary="%s"', "0a-2c", "form-data; name=note; filename=a; filename*=utf-8''a%20"),
    "Apache HttpClient": (
        "; boundary=%s; charset=ISO-8859-1",
        "x_Y-z",
        f"{NAMED}{TEXT}; charset=ISO-8859-1\r\nContent-Transfer-Encoding: 8bit",
    ),
    "Spring": (";charset=UTF-8;boundary=%s", "abc", f"{NAMED}{TEXT}\r\nContent-Length: 4"),
    "Go": ("; boundary=%s", "9be4", rf'{NAMED}; filename="a \"b\" \\c.txt"'),
    "JavaMail": ('; boundary="%s"', "----=_Part_0_1.2", rf'{NAMED}; filename="C:\dir\a;b.txt"'),
    "urllib3": ("; boundary=%s", "71c0", f'{NAMED}; filename="\x1b[0m\\"'),
    "by hand": ("; boundary=%s", "===12===", f'{NAMED};filename="a b.png";'),
}


@pytest.mark.parametrize(("content_type", "boundary", "headers"), CLIENTS.values(), ids=CLIENTS)
@pytest.mark.parametrize("lead", ["", "\r\n"])
def test_what_real_clients_write_is_admitted_and_measured(content_type, boundary, headers, lead):
    frame = (
        f"{lead}--{boundary}\r\nContent-Disposition: {headers}\r\n\r\nVALUE\r\n--{boundary}--{lead}"
    )
    options = {"headers": {"content-type": f"multipart/form-data{content_type % boundary}"}}
    assert passes(NOTE, frame.replace("VALUE", "1234").encode(), **options)
    assert refused(NOTE, frame.replace("VALUE", "12345").encode(), **options)[1] == "max_chars"
