"""Images in messages, as the URLs and paths that the engine reads."""

import base64
import io
import os
from typing import Any, Protocol, runtime_checkable

from .errors import InvalidRequestError

EXIF_ORIENTATION = 0x0112
PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


@runtime_checkable
class PillowImage(Protocol):
    """Recognizes a Pillow image without importing Pillow, which need not be installed."""

    def getexif(self) -> Any: ...


Image = str | bytes | bytearray | memoryview | os.PathLike[str] | PillowImage
"""A path, a URL, a data URI, the contents of a file, or a Pillow image."""


def image_part(image: Any) -> dict[str, Any]:
    if isinstance(image, PillowImage):
        image = encode_png(image)
    if isinstance(image, bytes | bytearray | memoryview):
        image = "data:;base64," + base64.b64encode(image).decode()
    if not isinstance(image, str | os.PathLike):
        kinds = "a path, a URL, bytes or a Pillow image"
        raise InvalidRequestError(f"an image must be {kinds}, not {type(image).__name__}", "images")
    return {"type": "image_url", "image_url": {"url": os.path.expanduser(image)}}


def encode_png(image: Any) -> bytes:
    """A Pillow image as an uncompressed PNG file, with no metadata but its EXIF orientation."""
    file = io.BytesIO()
    exif = type(image.getexif())()
    try:
        # Some formats are turned upright as they load, so the orientation is read afterwards.
        image.load()
        exif[EXIF_ORIENTATION] = image.getexif().get(EXIF_ORIENTATION, 1)
        if image.mode not in PNG_MODES:
            image = image.convert("I;16" if image.mode == "I" else "RGBA")
        image.save(file, "PNG", compress_level=0, exif=exif, icc_profile=None)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"the image cannot be read: {error}", "images") from error
    return file.getvalue()
