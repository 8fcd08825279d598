"""Repairs, in memory, files that Pillow refuses although they hold every pixel."""

import io
import struct

from PIL import Image

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_END_OF_JPEG = b"\xff\xd9"


def png_without_metadata(content: bytes) -> bytes | None:
    """Drops the colour profile and the text, which Pillow limits to 1 MB each."""
    kept, start = [_PNG], len(_PNG)
    while start + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        if name not in _PNG_METADATA:
            kept.append(content[start : start + length + 12])
        start += length + 12
    repaired = b"".join(kept)
    return repaired if repaired != content else None


def jpeg_with_end_marker(content: bytes) -> bytes | None:
    """Adds the marker if no more than that is missing.

    A decoder would take the marker as leave to fill in the rest of half a picture. So the file is
    continued in two ways first, and is whole only if both give the same pixels.
    """
    content = content.removesuffix(_END_OF_JPEG[:1])
    try:
        is_progressive = Image.open(io.BytesIO(content), formats=["JPEG"]).info.get("progressive")
        ending = _END_OF_JPEG if is_progressive else b""  # these show nothing before the marker
        one, other = (
            Image.open(io.BytesIO(content + filler * 64 + ending), formats=["JPEG"]).tobytes()
            for filler in (b"\x00", b"\xd6")
        )
    except (OSError, ValueError, SyntaxError):
        return None
    return content + _END_OF_JPEG if one == other else None


BY_SIGNATURE = {_PNG: png_without_metadata, b"\xff\xd8": jpeg_with_end_marker}
