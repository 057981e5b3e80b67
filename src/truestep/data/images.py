"""Images: from a column's value to an `ImageRef`, and from there to pixels that look as they do in a viewer."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from truestep.data.config import MAX_IMAGE_PIXELS
from truestep.errors import UserError
from truestep.records import ImageRef

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TOO_LARGE = f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."


def to_image_ref(value: Any, folder: Path) -> ImageRef:
    """`value` is a path (relative to `folder`), bytes, a data URL, a PIL image, or a mapping that holds one."""
    if isinstance(value, Mapping):
        value = next((value[key] for key in ("bytes", "path", "image", "image_url", "url") if value.get(key)), None)
        return to_image_ref(value, folder)
    if isinstance(value, ImageRef):
        return value
    if isinstance(value, Image.Image):
        return _from_pixels(value)
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except ValueError as error:
            raise UserError(f"an image's data URL is not valid base64 ({error}). Encode it again.") from error
    if isinstance(value, bytes):
        return ImageRef(value, hashlib.sha256(value).hexdigest())
    if isinstance(value, str | Path):
        return _from_path(str(value), folder)
    raise UserError(f"an image is {value!r:.60}. Give a path, bytes or a PIL image.")


def open_image(image_ref: ImageRef) -> Image.Image:
    """In RGB, upright, and on white where it is transparent."""
    if not isinstance(image_ref.source, Path | bytes):
        return image_ref.source.draw()
    with _opened(image_ref.source) as (image, _):
        return _as_viewed(image)


def image_size(image_ref: ImageRef) -> tuple[int, int]:
    """The width and height of `open_image(image_ref)`. Finds a damaged file too, without decoding it where it can."""
    if not isinstance(image_ref.source, Path | bytes):
        return image_ref.source.size
    with _opened(image_ref.source) as (image, content):
        size = image.size
        # The base method reads only the header; a PNG's own decodes the pixels to look for a tag behind them.
        upright = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1
        if upright and image.format == "PNG" and b"eXIf" not in content:
            image.verify()
        elif upright and image.format == "JPEG":
            image.draft("L", (1, 1))
            image.load()
        else:
            size = _as_viewed(image).size
        return size


def _from_path(name: str, folder: Path) -> ImageRef:
    if name.startswith(("http://", "https://")):
        raise UserError(f"the image {name:.200} is a web address. Download it, and give its path.")
    path = folder / name.removeprefix("file://")
    try:
        candidates = (path, Path(name).expanduser(), folder / name.strip().replace("\\", "/"))
        found = next((candidate for candidate in candidates if (folder / candidate).is_file()), None)
        if found is not None:
            with (folder / found).open("rb") as file:
                return ImageRef((folder / found).absolute(), hashlib.file_digest(file, "sha256").hexdigest())
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"the image {name!r:.200} cannot be opened ({error!s:.100}). Correct its path.") from error
    raise UserError(f"there is no image file {path}. Correct the path, which is relative to the data file.")


def _from_pixels(image: Image.Image) -> ImageRef:
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise UserError(f"an image of {image.width} x {image.height} {_TOO_LARGE}")
    encoded = io.BytesIO()
    try:
        viewed = _as_viewed(image)
        viewed.save(encoded, "PNG", compress_level=1, icc_profile=None)
    except (OSError, ValueError, SystemError) as error:
        raise UserError(f"an image cannot be read ({error}). Replace it.") from error
    # The digest is of the pixels, since the encoded bytes differ between builds of Pillow.
    return ImageRef(encoded.getvalue(), hashlib.sha256(repr(viewed.size).encode() + viewed.tobytes()).hexdigest())


@contextmanager
def _opened(source: Path | bytes) -> Iterator[tuple[Image.Image, bytes]]:
    name = f"the image {source}" if isinstance(source, Path) else "an image"
    try:
        content = source.read_bytes() if isinstance(source, Path) else source
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        yield image, content
    except Image.DecompressionBombError as error:
        raise UserError(f"{name} {_TOO_LARGE}") from error
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not in a known format. Save it as one of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # each of Pillow's decoders has its own kinds of error
        raise UserError(f"{name} cannot be read ({error}). Replace the file.") from error


def _as_viewed(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
