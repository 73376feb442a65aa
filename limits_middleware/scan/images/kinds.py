"""What kind of image some bytes are, judging by how they start."""

import re

HEAD_BYTES = 32

_KINDS = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "avif": rb"....ftyp(?:avi[fs]|m[is]f1)",
    "iptc": rb"\x1c[\x01-\x09\xf0].[\0-\x84]",
    # What Pillow or its usual plugins would open, and we can't measure.
    "other": rb"""
        (?:II|MM)(?:[*+]\0|\0[*+])                  # TIFF
      | [\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0(?:.{4}|.{8})\x01\0  # BMP
      | BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0
      | \0\0[\x01\x02]\0[^\0] | icns\0              # icons and cursors
      | ....ftyp(?:hei[cxms]|hev[cxms])             # HEIF
      | \xff\x4f\xff\x51 | \0\0\0\x0c(?:jP\ \ |JXL\ )   # JPEG 2000 and XL
      | .{16}(?:\x3f\x80\0\0|\0\0\x80\x3f)        # SPIDER
      | P[1-6f]\s+[+\d_]*(?:\#|\s+[\#+\d]|\s*\Z)       # Netpbm
      | P7\ 332 | (?:Py|P0)(?:CMYK|P|RGBA)\s        # and its kin
      | .[\0\x01][\x01-\x03\x09-\x0b].{13}[\x01\x08\x10\x18\x20]   # TGA
      | \x0a[\0\x02\x03\x05].[\x01\x02\x04\x08] | \xb1\x68\xde\x3a # PCX, DCX
      | 8BPS | qoif | DDS\ \x7c | BLP[12][\0\x01] | FTEX | DanM | LinS | \x01\xda.[\x01\x02]
      | \x59\xa6\x6a\x95 | \x80\xe8\0\0 | \0{7}\x04 | ....[\x11\x12]\xaf.{8}[\0\x03]\0
      | \xc5\xd0\xd3\xc6 | %!PS | \xd7\xcd\xc6\x9a | SIMPLE\s\s | \0.{19}GIMP
      | /\*\ XPM\ \*/ | \s*\#define\s+\w*_width | Image\ (?:type:.+image|size\ \()
    """,
}
_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (kind.encode(), pattern) for kind, pattern in _KINDS.items()),
    re.DOTALL | re.VERBOSE,
)


def kind_of(head: bytes) -> str | None:
    """A kind that we can measure, or "other"; None for what is no image."""
    found = _PATTERN.match(head)
    return found and found.lastgroup
