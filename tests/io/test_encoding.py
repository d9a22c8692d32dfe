import io

import cv2
import numpy as np
import pytest
from PIL import Image

from fineseg.errors import UserError
from fineseg.io import image as image_io
from fineseg.io.image import encode_image, encode_png


@pytest.mark.parametrize("seed", range(12))
def test_pillow_and_libpng_decode_encoded_png(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(image_io, "STRIP_BYTES", int(rng.choice([1, 300, 10**6])))
    shape = (*rng.choice([1, 2, 37, 150], 2), *[(), (3,), (4,)][seed % 3])
    values = rng.integers(0, 256, shape, np.uint8)[::-1].swapaxes(0, 1)
    data = encode_png(values)
    Image.open(io.BytesIO(data)).verify()  # verifies the chunk checksums
    np.testing.assert_array_equal(Image.open(io.BytesIO(data)), values)
    libpng_result = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    order = [2, 1, 0, 3][: values.shape[-1]] if values.ndim == 3 else slice(None)
    np.testing.assert_array_equal(libpng_result[..., order], values)


def test_lossy_formats_keep_color_profile_and_alpha():
    rgba = np.full((40, 50, 4), (200, 30, 90, 0), np.uint8)
    rgba[..., 3] = np.random.default_rng(0).integers(1, 256, (40, 50))
    for format, source in (("jpeg", rgba[..., :3]), ("webp", rgba)):
        image = Image.open(io.BytesIO(encode_image(source, format, b"profile")))
        assert (image.format, image.info["icc_profile"]) == (format.upper(), b"profile")
        assert np.abs(np.array(image) - source.astype(int)).max() <= 3
    np.testing.assert_array_equal(np.array(image)[..., 3], rgba[..., 3])
    with pytest.raises(UserError, match="at most 16383 pixels per side"):
        encode_image(np.zeros((1, 16384, 3), np.uint8), "webp")
