"""Images as Pillow writes them, and some that were altered to mislead a reader."""

import random
import struct
import zlib
from base64 import b64encode
from io import BytesIO

from PIL import Image
from pillow_heif import register_heif_opener

register_heif_opener()

SIZE = (301, 200)


def picture(kind="PNG", size=SIZE, mode="RGB", frames=1, **options):
    first, *others = (
        Image.new("RGB", size, (60 * n, 128, 64)).convert(mode) for n in range(frames)
    )
    first.paste(Image.frombytes("L", (40, 40), random.Random(0).randbytes(1600)))
    if others:
        options |= {"save_all": True, "append_images": others}
    first.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{b64encode(data).decode()}"


def _exif(size):
    exif = Image.Exif()
    exif[0x0112], exif[0x010E] = 6, "x" * size  # turned on its side, with a long description
    return exif.tobytes()


def _chunk(kind, data):
    return struct.pack(">I4s", len(data), kind) + data + zlib.crc32(kind + data).to_bytes(4)


def png_header(width, height):
    return _chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))


def png_claiming(width, height):
    small = picture(size=(40, 40))
    return small[:8] + png_header(width, height) + small[33:]


def _with_second_header():
    whole = picture()
    return whole[:8] + png_header(1, 1) + whole[8:]


def _behind_a_thumbnail():
    thumbnail, whole = picture("JPEG", (40, 40)), picture("JPEG")
    return whole[:2] + b"\xff\xe1" + (len(thumbnail) + 2).to_bytes(2) + thumbnail + whole[2:]


def _with_two_frame_headers():
    whole = picture("JPEG")
    at = whole.index(b"\xff\xc0")
    return whole[:at] + whole[at : at + 5] + b"\0\1\0\1" + whole[at + 9 : at + 19] + whole[at:]


def _beyond_its_screen():
    whole = picture("GIF")
    return whole[:6] + b"\1\0\1\0" + whole[10:]


def _with_bytes(whole, at, data):
    return whole[:at] + data + whole[at + len(data) :]


_LARGE = {"exif": _exif(60_000), "icc_profile": random.Random(1).randbytes(700_000)}
PICTURES = {
    "png": picture(),
    "png, animated": picture(frames=3),
    "png with large blocks": picture(**_LARGE),
    "png with a second header": _with_second_header(),
    "jpeg": picture("JPEG"),
    "jpeg, progressive": picture("JPEG", progressive=True),
    "jpeg, CMYK": picture("JPEG", mode="CMYK"),
    "jpeg with large blocks": picture("JPEG", **_LARGE),
    "jpeg behind a thumbnail": _behind_a_thumbnail(),
    "jpeg with two frame headers": _with_two_frame_headers(),
    "jpeg with padding": picture("JPEG").replace(b"\xff\xc0", b"junk\xff\xff\xff\xc0", 1),
    "gif": picture("GIF"),
    "gif, animated": picture("GIF", frames=3, loop=0, comment="x" * 700),
    "gif beyond its screen": _beyond_its_screen(),
    "webp": picture("WEBP"),
    "webp, lossless": picture("WEBP", lossless=True),
    "webp, animated": picture("WEBP", frames=3),
    "webp with large blocks": picture("WEBP", mode="RGBA", **_LARGE),
    "avif": picture("AVIF", speed=10),
    "avif, animated": picture("AVIF", frames=3, speed=10),
    "avif with large blocks": picture("AVIF", mode="RGBA", speed=10, **_LARGE),
    "heic": picture("HEIF", (350, 172), enc_params={"preset": "ultrafast"}),
    "bmp": picture("BMP"),
    "bmp, upside down": _with_bytes(picture("BMP"), 22, struct.pack("<i", -SIZE[1])),
    "bmp, oldest": _with_bytes(picture("BMP"), 14, struct.pack("<I4H", 12, *SIZE, 1, 24)),
    "tiff": picture("TIFF"),
    "tiff, compressed": picture("TIFF", compression="tiff_lzw", frames=3),
    "tiff, big-endian": picture("TIFF", mode="I;16B"),
    "tiff, big": picture("TIFF", big_tiff=True),
}
