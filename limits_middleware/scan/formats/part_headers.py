"""The headers of a multipart form and of its parts, in the spellings that all parsers agree on.

Parsers differ on which of two parameters wins, on ``name*=``, on folded lines, and on where
a quoted string with backslashes ends. Every pattern here is possessive, so matching is linear.
"""

import re
from typing import NamedTuple

_TOKEN = rb"[\w!#$%&'*+.^`|~-]++"
_QUOTED = rb'"(?:[^"\\]++|\\.)*+"'
_PARAMETER = re.compile(rb';[ \t]*+(%b)=(%b|[^";\\]*+)[ \t]*+' % (_TOKEN, _QUOTED))
_KIND = re.compile(rb"[ \t]*+%b(?:/%b)?+[ \t]*+" % (_TOKEN, _TOKEN))
_MAX_PARAMETERS = 16
_NOT_UTF8 = re.compile(rb'charset(?!=("?)utf-8\1[ \t]*+(?:;|\Z))')
_LINES = re.compile(rb"(?:%b:[^\x00\x0a-\x0d\x1c-\x1f]*+\r\n){1,32}+" % _TOKEN)
_NAME_ANYWHERE = re.compile(rb";\s*+name\s*+[*=]")
# As browsers and urllib3 write it. Nothing follows that a parser could misread.
_BACKSLASH_ENDS_FILENAME = re.compile(rb'(; filename="[^"\\]*+)\\"\Z')
_BOUNDARY = re.compile(rb'(?! )[^\x00-\x1f"%;<>\\\x7f-\xff]{1,200}+(?<! )')
_LOOSE_BOUNDARY = re.compile(rb'boundary\s*+=\s*+"?+([^";]{1,200})', re.IGNORECASE)
_LEADING_TOKEN = re.compile(_TOKEN)


class Boundary(NamedTuple):
    text: bytes
    is_clear: bool
    rival: bytes = b""
    """What Litestar takes it for, where it lacks the quotes that it needs."""


class Part(NamedTuple):
    name: bytes
    is_file: bool
    has_other_charset: bool
    is_base64: bool
    """It says so in Content-Transfer-Encoding, which Django obeys."""


def read_boundary(content_type: bytes) -> Boundary | None:
    parameters = _parameters(content_type) or {}
    written = parameters.get(b"boundary", b"")
    text = written.strip(b'"')
    is_disguised = any(b"*" in key or b";" in value for key, value in parameters.items())
    if is_disguised or not _BOUNDARY.fullmatch(text):
        loose = _LOOSE_BOUNDARY.search(content_type)
        return loose and Boundary(loose[1].rstrip(), is_clear=False)
    token = _LEADING_TOKEN.match(written)
    return Boundary(text, True, token[0] if token and token[0] != text else b"")


def read_part(block: bytes) -> Part | None:
    """From header lines that each end in CRLF. None unless they give it exactly one plain name."""
    if not _LINES.fullmatch(block):
        return None
    headers = [line.partition(b":") for line in block.split(b"\r\n")]
    dispositions = [value for name, _, value in headers if name.lower() == b"content-disposition"]
    if len(dispositions) != 1:
        return None
    parameters = _parameters(_BACKSLASH_ENDS_FILENAME.sub(rb'\1_"', dispositions[0]))
    if parameters is None or any(key.startswith(b"name*") for key in parameters):
        return None
    name = parameters.get(b"name", b"")
    if not (name.startswith(b'"') or _LEADING_TOKEN.fullmatch(name)):
        return None
    # After a backslash, a parser may end a quoted string elsewhere, and then find another name.
    before, backslash, rest = dispositions[0].lower().partition(b"\\")
    if backslash and (len(_NAME_ANYWHERE.findall(before)) > 1 or _NAME_ANYWHERE.search(rest)):
        return None
    name = name[1:-1] if name.startswith(b'"') else name
    types = [value for header, _, value in headers if header.lower() == b"content-type"]
    return Part(
        name.replace(b"\\\\", b"\\").replace(b'\\"', b'"'),
        is_file=parameters.get(b"filename", b"") not in (b"", b'""'),
        has_other_charset=any(_NOT_UTF8.search(value.lower()) for value in types),
        is_base64=any(
            h.lower() == b"content-transfer-encoding" and b"base64" in v.lower()
            for h, _, v in headers
        ),
    )


def _parameters(value: bytes) -> dict[bytes, bytes] | None:
    """By lower-case name, with values as written. None unless each is given once, plainly."""
    parameters: dict[bytes, bytes] = {}
    found = _KIND.match(value)
    while found and value[found.end() :].strip(b" \t") not in (b"", b";"):
        found = _PARAMETER.match(value, found.end())
        if not found or found[1].lower() in parameters or len(parameters) == _MAX_PARAMETERS:
            return None
        parameters[found[1].lower()] = found[2].rstrip(b" \t")
    return parameters if found else None
