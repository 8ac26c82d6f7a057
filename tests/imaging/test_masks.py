"""The quick ways with masks and voxels give what the plain ones do."""

import io

import numpy as np
import pytest
from scipy import ndimage

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import unpacking
from vessel_tumor.imaging.masks import marked_places, overlaid
from vessel_tumor.preprocessing.skull import fill_holes


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("share", [0, 0.05, 0.6, 1])
def test_random_masks_in_either_memory_order(order, share):
    random = np.random.default_rng(0)
    for shape in random.integers(1, 12, (10, 3)):
        mask = np.asarray(random.random(shape) < share, order=order)
        base, values = random.integers(0, 4, (2, *shape), np.uint8)
        assert np.array_equal(marked_places(mask), np.argwhere(mask))
        assert np.array_equal(overlaid(base, mask, values), np.where(mask, values, base))
        by_plane = [
            np.stack([ndimage.binary_fill_holes(plane) for plane in np.moveaxis(mask, axis, 0)], axis)
            for axis in range(3)
        ]
        assert np.array_equal(fill_holes(mask), np.any(by_plane, axis=0))


@pytest.mark.parametrize("size", [0, 99, 100, 101, 350])
def test_a_stream_longer_than_the_first_allocation_is_read_whole(size, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 100)
    content = np.random.default_rng(size).bytes(size)
    assert unpacking.read_exactly(io.BytesIO(content), size).tobytes() == content
    with pytest.raises(Refusal, match=f"it holds {size}$"):
        unpacking.read_exactly(io.BytesIO(content), 10**15)
