"""One small picture in many kinds of file, with the colours of its quarters as Pillow reads them."""

import base64
import io
import struct
import zlib
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from common import save

CENTRES = [(15, 9), (45, 9), (15, 27), (45, 27)]
ORIENTATION = 0x0112
TURN = Image.Transpose
# What a camera does to the upright picture for each EXIF orientation from 2 on.
STORED = [
    *(TURN.FLIP_LEFT_RIGHT, TURN.ROTATE_180, TURN.FLIP_TOP_BOTTOM),
    *(TURN.TRANSPOSE, TURN.ROTATE_90, TURN.TRANSVERSE, TURN.ROTATE_270),
]
COLOURS = [[200, 30, 40, 255], [20, 180, 60, 255], [30, 50, 210, 128], [255, 0, 255, 0]]


def entry(name: str, image: Image.Image, **options: Any) -> dict[str, Any]:
    file = io.BytesIO()
    image.save(file, name.split()[-1], **options)
    read = ImageOps.exif_transpose(Image.open(file))
    if read.mode == "I;16":
        read = Image.fromarray((np.array(read) // 257).astype(np.uint8))
    shown = Image.alpha_composite(Image.new("RGBA", (60, 36), "white"), read.convert("RGBA"))
    quarters = [int(value) for x, y in CENTRES for value in np.array(shown)[y, x, :3]]
    return {"name": name, "quarters": quarters, "data": base64.b64encode(file.getvalue()).decode()}


def oriented(image: Image.Image, orientation: int, kind: str, **options: Any) -> dict[str, Any]:
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    stored = image.transpose(STORED[orientation - 2]) if orientation > 1 else image
    return entry(f"orientation {orientation} {kind}", stored, exif=exif, **options)


def bomb() -> str:
    """A PNG that claims to be 70,000 pixels square."""

    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 70_000, 70_000, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(b""), b"IEND"]
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))).decode()


def main() -> None:
    indices = np.kron(np.array([[0, 1], [2, 3]], np.uint8), np.ones((18, 30), np.uint8))
    rgba = Image.fromarray(np.array(COLOURS, np.uint8)[indices])
    rgb, grey, palette = rgba.convert("RGB"), rgba.convert("L"), Image.fromarray(indices)
    palette.putpalette([value for colour in COLOURS for value in colour[:3]])
    deep, packed = Image.fromarray(np.array(grey).astype(np.uint16) * 257), {"compression": "tiff_lzw"}
    files = [oriented(rgb, orientation, "jpeg", optimize=True) for orientation in range(1, 9)]
    files += [oriented(rgb, 6, "png"), oriented(rgb, 6, "webp", lossless=True), oriented(rgb, 6, "tiff", **packed)]
    files += [entry(f"{image.mode} png", image) for image in (rgb, rgba, grey, rgba.convert("LA"), deep)]
    files += [entry(f"{image.mode} tiff", image, **packed) for image in (rgba, grey, rgb.convert("CMYK"), deep)]
    files += [entry(f"{image.mode} jpeg", image, optimize=True) for image in (grey, rgb.convert("CMYK"))]
    files += [
        entry("palette png", palette, transparency=3),
        entry("animated gif", palette, transparency=3, save_all=True, append_images=[palette.rotate(180)]),
        entry("progressive jpeg", rgb, progressive=True),
        entry("lossy webp", rgba, quality=90),
        entry("bilevel bmp", grey.point(lambda value: 255 * (value > 100)).convert("1")),
    ]
    save("images", {"files": files, "bomb": bomb()})


if __name__ == "__main__":
    main()
