import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from truestep.data import images
from truestep.data.config import DataConfig
from truestep.data.images import image_size, open_image
from truestep.data.load import load_data
from truestep.errors import UserError

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture_of(value):
    return load_data(DataConfig(), 0, [{"prompt": "Look", "image": value}]).train[0].images[0]


def test_an_image_is_the_same_however_a_row_gives_it(tmp_path):
    content = encoded(Image.fromarray(NOISE))
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a.png").write_bytes(content)
    url = "data:image/png;base64," + base64.b64encode(content).decode()
    rows = [{"prompt": "Look", "image": value} for value in ("pictures/a.png", "pictures\\a.png", url)]
    rows += [{"prompt": "Look", "images": '["pictures/a.png"]'}]
    rows += [{"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    pictures = [row.images[0] for row in load_data(DataConfig(train=str(tmp_path / "rows.json")), 0).train]
    pictures += map(picture_of, [content, {"bytes": content, "path": "gone.png"}, Image.fromarray(NOISE)])
    assert [np.array_equal(open_image(picture), NOISE) for picture in pictures] == [True] * 8


def palette_with_a_clear_entry():
    image = Image.new("P", (1, 1), 0)
    image.putpalette([200, 0, 0])
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("image", "seen"),
    [
        (Image.new("RGBA", (1, 1), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("RGBA", (1, 1), (255, 0, 0, 51)), (255, 204, 204)),
        (Image.new("LA", (1, 1), (0, 0)), (255, 255, 255)),
        (palette_with_a_clear_entry(), (255, 255, 255)),
        (Image.new("RGB", (1, 1), (9, 99, 199)).quantize(), (9, 99, 199)),
        (Image.new("L", (1, 1), 77), (77, 77, 77)),
        (Image.new("I;16", (1, 1), 77 * 257), (77, 77, 77)),
    ],
)
def test_transparent_palette_and_grey_images_look_as_in_a_viewer(image, seen):
    assert [open_image(picture_of(value)).getpixel((0, 0)) for value in (image, encoded(image))] == [seen, seen]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photo_taken_sideways_is_upright_and_measured_so(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    content = encoded(Image.fromarray(NOISE), kind, exif=exif)
    stored = np.asarray(Image.open(io.BytesIO(content)))
    for picture in map(picture_of, [content, Image.open(io.BytesIO(content))]):
        assert np.array_equal(open_image(picture), np.rot90(stored, -1))
        assert image_size(picture) == (24, 40)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP"])
def test_measuring_finds_an_image_that_was_cut_short(kind):
    content = encoded(Image.fromarray(NOISE), kind)
    assert image_size(picture_of(content)) == (40, 24)
    with pytest.raises(UserError, match="cannot be read"):
        image_size(picture_of(content[:-200]))


def test_an_image_over_the_pixel_limit_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 40 * 24 - 1)
    for value in (encoded(Image.fromarray(NOISE))[:100], Image.fromarray(NOISE)):
        with pytest.raises(UserError, match=r"limit of .* pixels"):
            image_size(picture_of(value))
