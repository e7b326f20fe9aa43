import keras
import numpy as np
import pytest

from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import PAD_COLOR, Geometry


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("fit", ["squash", "pad", "crop"])
@pytest.mark.parametrize("shape", [(75, 131), (300, 170), (20, 21), (60, 500)])
def test_decoder_matches_keras_resizing_up_to_rounding(shape, fit, interpolation):
    image = np.random.default_rng(0).integers(40, 216, (*shape, 3), np.uint8)
    geometry = Geometry(48, 0.875, interpolation, fit)
    expected = keras.layers.Resizing(
        geometry.side,
        geometry.side,
        interpolation,
        crop_to_aspect_ratio=fit == "crop",
        pad_to_aspect_ratio=fit == "pad",
        fill_value=PAD_COLOR,
        antialias=True,
    )(image[None].astype("f4"))
    error = Decoder(geometry).decode_centered(image) - geometry.crop_center(np.asarray(expected)[0])
    if fit == "crop":  # at the border, the decoder's filter also reads pixels that Keras crops
        error = error[2:-2, 2:-2]
    assert np.abs(error).max() < 1.25 and np.sqrt(np.mean(error**2)) < 0.45
