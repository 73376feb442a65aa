"""What kind of image some bytes are, judging by how they start."""

import re

HEAD_BYTES = 32

_KINDS = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "heif": rb"....ftyp(?:avi[fs]|m[is]f1|hei[cxms]|hev[cxms])",
    "bmp": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "tiff": rb"II[*+]\0|MM\0\*",
    # What Pillow or its usual plugins would open, and we can't measure.
    "other": rb"""
        (?:II\0|MM\0?)[*+]\0?(?=.*\0)              # TIFF that readers disagree about
      | (?:\x0c\0\0\0.{4}|[\x28\x34\x38\x40\x6c\x7c]\0\0\0.{8})
        \x01\0[\x01\x04\x08\x10\x18\x20]\0          # BMP without its file header
      | icns\0
      | \xff\x4f\xff\x51 | \0\0\0\x0c(?:jP\ \ |JXL\ )   # JPEG 2000 and XL
      | .{16}(?:\x3f\x80\0\0|\0\0\x80\x3f)        # SPIDER
      | P7\ 332 | (?:Py|P0)(?:CMYK|P|RGBA)\s        # and its kin
      | \x0a(?:[\0\x02\x03\x05].\x01|\x05.[\x02\x04\x08]) | \xb1\x68\xde\x3a # PCX, DCX
      | 8BPS\0 | (?:qoif|FTEX|DanM|LinS)(?=.*[\0-\x08\x80-\xff])
      | DDS\ \x7c\0 | BLP[12][\0\x01] | \x01\xda.[\x01\x02]
      | \x59\xa6\x6a\x95 | \x80\xe8\0\0 | \0{7}\x04 | ....[\x11\x12]\xaf.{8}[\0\x03]\0
      | \xc5\xd0\xd3\xc6 | %!PS | \xd7\xcd\xc6\x9a | SIMPLE\s\s+(?:=|T[\s/]|\Z) | \0.{19}GIMP
      | /\*\ XPM\ \*/
    """,
    # Text and sound can start like these, so they need a closer look.
    "icon": rb"\0\0[\x01\x02]\0(?!\0\0)",
    "tga": rb".[\0\x01][\x01-\x03\x09-\x0b].{13}[\x01\x08\x10\x18\x20]",
    "iptc": rb"\x1c[\x01-\x09\xf0].[\0-\x84]",
    "netpbm": rb"P[1-6f]\s",
    "header": rb"\s*\#define\s+\w*_width | Image\ (?:type:|size\ \()",
}
_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (kind.encode(), pattern) for kind, pattern in _KINDS.items()),
    re.DOTALL | re.VERBOSE,
)


def kind_of(head: bytes) -> str | None:
    """A kind that has a walk, or "other"; None for what is no image."""
    found = _PATTERN.match(head)
    return found and found.lastgroup
