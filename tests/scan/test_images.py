"""Caps on decoded bytes and pixels. Pillow says what an image's size is."""

import json
import math
import random
import struct
from base64 import b64encode, encodebytes, urlsafe_b64encode
from io import BytesIO
from urllib.parse import urlencode

import httpx
import pytest
from PIL import Image

from limits_middleware import Rule
from tests.support.harness import dumps, passes, refused, route, send
from tests.support.pictures import PICTURES, SIZE, data_url, picture, png_claiming

PIXELS = math.prod(SIZE)
PNG = PICTURES["png"]


def in_json(data, **rule):
    return route(fields={"image": Rule(**rule)}), dumps({"image": data_url(data)}), {}


def in_a_form(data, **rule):
    request = httpx.Request("POST", "http://x", files={"image": ("a.png", data)})
    headers = {"content-type": request.headers["content-type"]}
    return route(format="form", fields={"image": Rule(**rule)}), request.read(), headers


def urlencoded(data, **rule):
    body = urlencode({"image": data_url(data)}).encode()
    return route(format="form", fields={"image": Rule(**rule)}), body, {}


def as_the_body(data, **rule):
    return route(format="raw", fields={"$": Rule(**rule)}), data, {}


CARRIERS = [in_json, in_a_form, urlencoded, as_the_body]


def assert_cap_is_exact(carrier, data, option, amount):
    policy, body, headers = carrier(data, **{option: amount})
    assert passes(policy, body, headers=headers)
    policy, body, headers = carrier(data, **{option: amount - 1})
    assert refused(policy, body, headers=headers)[:2] == (413, option)


@pytest.mark.parametrize("carrier", [in_json, as_the_body])
@pytest.mark.parametrize("name", PICTURES)
def test_the_verdict_agrees_with_pillow(name, carrier):
    pixels = math.prod(Image.open(BytesIO(PICTURES[name])).size)
    assert pixels == PIXELS
    assert_cap_is_exact(carrier, PICTURES[name], "max_pixels", pixels)


@pytest.mark.parametrize("carrier", CARRIERS)
def test_every_carrier_has_every_cap(carrier):
    assert_cap_is_exact(carrier, PNG, "max_pixels", PIXELS)
    assert_cap_is_exact(carrier, PNG, "max_total_pixels", PIXELS)
    for size in (999, 1000, 1001):
        assert_cap_is_exact(carrier, bytes(size), "max_decoded_bytes", size)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in PICTURES if "large" not in name])
def test_no_damage_makes_pillow_see_more_than_we_do(name):
    rng, policy = random.Random(name), as_the_body(b"", max_pixels=PIXELS, only_images=False)[0]
    larger = 0
    for _ in range(600):
        data = bytearray(PICTURES[name])
        for _ in range(rng.randrange(1, 4)):
            at = int(min(len(data), 900) * rng.random() ** 2)
            data[at : at + rng.randrange(2)] = rng.choice([b"", b"\xff", rng.randbytes(1)])
        try:
            pixels = math.prod(Image.open(BytesIO(data)).size)
        except Exception:
            continue
        if pixels > PIXELS:
            larger += 1
            assert send(policy, bytes(data))[0].status in (413, 422), data[:900].hex()
    assert larger or name not in ("jpeg", "gif")  # most others have checksums, or two sizes


SPELLINGS = {
    "bare": lambda data: dumps(b64encode(data).decode()),
    "upper-case prefix": lambda data: dumps("DATA:IMAGE/PNG;BASE64," + b64encode(data).decode()),
    "with parameters": lambda data: dumps(data_url(data, "png;name=a.png")),
    "escaped slashes": lambda data: dumps(data_url(data)).replace(b"/", b"\\/"),
    "escaped plus": lambda data: dumps(data_url(data)).replace(b"+", b"\\u002B"),
    "in lines": lambda data: dumps(encodebytes(data).decode()),
    "in CRLF lines": lambda data: dumps("\r\n" + encodebytes(data).decode().replace("\n", "\r\n")),
    "URL-safe": lambda data: dumps(urlsafe_b64encode(data).decode()),
    "no padding": lambda data: dumps(data_url(data).rstrip("=")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["png", "jpeg", "gif"])
def test_base64_as_people_send_it(name, spelling):
    def carrier(data, **rule):
        return route(fields={"a": Rule(**rule)}), b'{"a":%b}' % SPELLINGS[spelling](data), {}

    assert_cap_is_exact(carrier, PICTURES[name], "max_pixels", PIXELS)
    assert_cap_is_exact(carrier, PICTURES[name], "max_decoded_bytes", len(PICTURES[name]))


@pytest.mark.parametrize("junk", ["!", "é", "😀", " ", "\\", "-"])
def test_characters_that_a_decoder_drops_hide_nothing(junk):
    text = b64encode(png_claiming(12_000, 9_000)).decode()
    policy = route(fields={"a": Rule(max_pixels=PIXELS, only_images=False)})
    for disguised in (junk * 1001 + text, junk.join(text)):
        assert refused(policy, dumps({"a": disguised}, ensure_ascii=False))[0] in (413, 422)


@pytest.mark.parametrize("text", ["é😀\n" * 400, 'a\\é"😀' * 400, "\ud83d" * 400])
def test_any_text_passes_where_other_content_may(text):
    policy = route(fields={"a": Rule(max_pixels=1, max_decoded_bytes=9999, only_images=False)})
    assert passes(policy, dumps({"a": text}, ensure_ascii=False))
    assert passes(policy, dumps({"a": text}))


def test_what_has_no_readable_size():
    strict, lenient = (
        route(fields={"a": Rule(max_pixels=9**9, only_images=o)}) for o in (True, False)
    )
    for link in ("https://example.com/a.png", "HTTP://example.com/" + "a" * 2000):
        assert passes(strict, dumps({"a": link}))
    for other in ("", "file:///etc/passwd", data_url(b"%PDF-1.7" + bytes(99)), data_url(PNG[:9])):
        assert refused(strict, dumps({"a": other})) == (422, "image", "/a")
    assert passes(lenient, dumps({"a": data_url(b"%PDF-1.7" + bytes(99))}))
    for kind in ("DIB", "ICO", "PPM", "JPEG2000", "TGA", "PCX", "QOI", "DDS", "SGI"):
        assert refused(lenient, dumps({"a": data_url(picture(kind))})) == (422, "image", "/a")
    assert refused(lenient, dumps({"a": "data:image/png,%89PNG"})) == (422, "image", "/a")


def test_rarer_kinds_are_told_from_prose():
    policy = route(fields={"a": Rule(max_pixels=1, only_images=False)})
    fields = {(3, 60): b"\3\1", (3, 20): b"\1\0", (3, 30): b"\1\0", (3, 120): b"\5", (8, 10): PNG}
    iptc = b"".join(b"\x1c" + bytes(tag) + len(v).to_bytes(2) + v for tag, v in fields.items())
    netpbm = [b"P5 +300 200 255\n" + bytes(99), b"P5" + b" " * 40 + b"300 200 255\n"]
    for image in (iptc, picture("SPIDER", mode="F"), picture("IM"), *netpbm):
        assert Image.open(BytesIO(image)).width > 1
        assert refused(policy, dumps({"a": data_url(image)}))[1] == "image"
    assert refused(policy, dumps({"a": "data: x," + b64encode(PNG).decode()}))[1] == "max_pixels"
    for start in (
        "Data: May 5, 2024",
        'data: {"a":1,"b":2}',
        "P1 2024 report",
        "Data: 2024, growth 5% in Q1",
        "data:1,2,3",
        "Image size is",
        "HAPPY",
    ):
        assert passes(policy, dumps({"a": start + " and so on" * 9}))


def test_posing_as_a_link_is_no_way_round_a_byte_cap():
    policy = route(fields={"a": Rule(max_decoded_bytes=900, max_pixels=1)})
    assert refused(policy, dumps({"a": "https://" + "A" * 1300}))[1] == "max_decoded_bytes"


def test_a_total_counts_every_image_and_pixels_join_the_cost():
    policy = route(fields={"a[*]": Rule(max_total_pixels=2 * PIXELS)})
    answer, spy = send(policy, body := dumps({"a": [data_url(PNG)] * 2}))
    plain = send(route(fields={"a[*]": Rule()}), body)[1]
    assert answer.status == 200
    assert spy.scope["limits"].cost - plain.scope["limits"].cost == 2 * 4 * PIXELS
    assert refused(policy, dumps({"a": [data_url(PNG)] * 3})) == (413, "max_total_pixels", "/a/2")


def test_tools_and_lines_have_pixel_rules_too():
    rules, arguments = {"a": Rule(max_pixels=PIXELS - 1)}, {"a": data_url(PNG)}
    call = {"params": {"arguments": arguments, "name": "t"}, "method": "tools/call", "id": 1}
    answer, spy = send(route(tools={"t": rules}), dumps(call))
    assert not spy.calls
    assert "pixels" in answer.json["result"]["content"][0]["text"]
    lines = route(format="jsonl", fields=rules)
    assert refused(lines, b"{}\n" + json.dumps(arguments).encode())[:2] == (413, "max_pixels")


def test_an_image_of_endless_tiny_segments_is_refused():
    policy, body, _ = as_the_body(b"\xff\xd8" + b"\xff\xfe\0\2" * 5000, max_pixels=9)
    assert send(policy, body + PICTURES["jpeg"][2:])[0].json["rule"] == "image"


LENIENT = {"max_pixels": PIXELS, "only_images": False}


def test_a_long_gif_is_measured():
    frames = [Image.new("P", (8, 8), number % 2) for number in range(2000)]
    for frame in frames:
        frame.putpalette([0, 0, 0, 255, 255, 255])
    frames[0].save(file := BytesIO(), "GIF", save_all=True, append_images=frames[1:], duration=20)
    assert Image.open(file).n_frames == 2000
    assert_cap_is_exact(in_json, file.getvalue(), "max_pixels", 64)


def test_a_tiffs_largest_page_counts():
    small, large = Image.new("L", (9, 9)), Image.new("L", SIZE)
    small.save(file := BytesIO(), "TIFF", save_all=True, append_images=[large])
    assert_cap_is_exact(as_the_body, file.getvalue(), "max_pixels", PIXELS)


@pytest.mark.parametrize("loudness", [1, 2, 5, 20, 60])
def test_quiet_sound_is_no_image(loudness):
    rng, policy = random.Random(loudness), as_the_body(b"", **LENIENT)[0]
    sound = struct.pack("<17000h", *(round(rng.gauss(0, loudness)) for _ in range(17_000)))
    clips = (sound[start : start + 32_000] for start in range(0, 1000, 2))
    assert [clip[:18].hex() for clip in clips if policy.check("POST /x", clip) != clip] == []


@pytest.mark.parametrize(
    "start", ["P2\n# A heading\nSome text", "P1 is urgent", "SIMPLE  rules", "LinSolve, a manual"]
)
def test_text_that_starts_like_an_image_is_none(start):
    text = start + " and so on" * 9
    assert passes(as_the_body(b"", **LENIENT)[0], text.encode())
    assert passes(route(fields={"a": Rule(**LENIENT)}), dumps({"a": text}))


def test_real_images_of_those_kinds_are_still_refused():
    plain = b"P2\n# " + b"a comment " * 40 + b"\n300 200\n255\n"
    Image.new("1", (8, 8)).save(file := BytesIO(), "XBM")
    bitmap = file.getvalue()
    icons = picture("ICO", bitmap_format="bmp"), picture("ICO", sizes=[(16, 16)])
    for image in (plain, *icons, picture("TGA", compression="tga_rle"), picture("IM"), bitmap):
        assert Image.open(BytesIO(image)).width > 1
        assert refused(as_the_body(b"", **LENIENT)[0], image)[1] == "image"
    as_a_url = dumps({"a": f"data:,{plain.decode()}"})
    assert refused(route(fields={"a": Rule(**LENIENT)}), as_a_url)[1] == "image"
