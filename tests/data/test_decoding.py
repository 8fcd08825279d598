import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vit_jax.data.decoding import Unreadable, decode
from vit_jax.data.preprocessing import Preprocessing, RandomCrop

NEUTRAL = (0.5,) * 3
UPRIGHT = np.kron(
    np.uint8([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [250, 250, 0]]]),
    np.ones((16, 32, 1), np.uint8),
)
AS_STORED = {  # by the EXIF standard's definition of each orientation
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def _encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def _png(width, height, depth, colour, rows, *chunks):
    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


@pytest.mark.parametrize("orientation", AS_STORED)
def test_every_exif_orientation_comes_out_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    jpeg = _encoded(
        Image.fromarray(AS_STORED[orientation](UPRIGHT)),
        "JPEG",
        exif=exif,
        quality=95,
        subsampling=0,
    )
    for picture in (jpeg, Image.open(io.BytesIO(jpeg))):
        np.testing.assert_allclose(np.asarray(decode(picture), int), UPRIGHT, atol=4)
    corners = Preprocessing(8, 8, NEUTRAL, NEUTRAL).fit(jpeg, RandomCrop(0.99, np.full(4, 0.5)))[
        ::7, ::7
    ]
    np.testing.assert_allclose(corners.astype(int), UPRIGHT[::31, ::63], atol=4)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_a_16_bit_ramp_stays_a_ramp(kind):
    ramp = Image.fromarray(np.linspace(0, 65535, 256).astype(np.uint16)[None])
    assert np.asarray(decode(_encoded(ramp, kind)))[0, :, 1].tolist() == list(range(256))


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (_encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (_encoded(Image.new("L", (1, 1), 77)), (77, 77, 77)),
        (_encoded(Image.new("1", (1, 1), 1)), (255, 255, 255)),
        (_encoded(Image.new("RGB", (1, 1), (9, 99, 199)).quantize(), "GIF"), (9, 99, 199)),
        (_encoded(Image.new("RGBA", (1, 1), (0, 255, 0, 0))), (255, 255, 255)),
        (_encoded(Image.new("LA", (1, 1), (0, 51))), (204, 204, 204)),
        (_png(1, 1, 8, 3, b"\0\0", (b"PLTE", b"\1\2\3"), (b"tRNS", b"\0")), (255, 255, 255)),
        (_png(1, 1, 16, 0, b"\0\x12\x34", (b"tRNS", b"\x12\x34")), (255, 255, 255)),
        (_png(1, 1, 4, 0, b"\0\x50", (b"tRNS", b"\0\5")), (255, 255, 255)),
    ],
    ids=[
        "cmyk",
        "grey",
        "1-bit",
        "palette",
        "hidden",
        "veiled",
        "clear index",
        "clear 16-bit",
        "clear 4-bit",
    ],
)
def test_colours_are_those_a_viewer_shows_over_white(file, colour):
    np.testing.assert_allclose(decode(file).getpixel((0, 0)), colour, atol=1)


def test_50_megapixels_and_one_pixel_are_read_and_10_gigapixels_refused():
    preprocessing = Preprocessing(16, 16, NEUTRAL, NEUTRAL, shortest_side=18)
    for size in ((8192, 6144), (1, 1)):
        assert (preprocessing.fit(_encoded(Image.new("L", size, 128), "JPEG")) == 128).all()
    with pytest.raises(Unreadable, match="limit of 120 megapixels"):
        decode(_png(100_000, 100_000, 8, 2, b""))


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF"]),
    st.integers(0, 400),
    st.binary(max_size=4),
)
def test_a_spoilt_file_decodes_or_is_refused(kind, place, junk):
    file = _encoded(Image.fromarray(UPRIGHT), kind)
    try:
        assert decode(file[:place] + junk + file[place + 4 :]).mode == "RGB"
    except Unreadable as error:
        assert str(error).startswith("Cannot read")


@given(st.integers(5, 90), st.integers(5, 90))
def test_the_central_crop_equals_resizing_and_then_cropping(width, height):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    w, h = (20 * side // min(width, height) for side in (width, height))
    left, top = (w - 16) // 2, (h - 16) // 2
    expected = image.resize((w, h), Image.Resampling.BILINEAR).crop(
        (left, top, left + 16, top + 16)
    )
    ours = Preprocessing(16, 16, NEUTRAL, NEUTRAL, shortest_side=20).fit(image)
    np.testing.assert_allclose(ours.astype(int), np.asarray(expected), atol=1)
