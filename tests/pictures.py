"""Small images, and folders of them."""

import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Smooth, and unlike itself however it is turned."""
    coarse = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype="uint8")
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def class_folders(folder, each=30):
    """In `upright` the stripes run down, and in `across` they run across."""
    random = np.random.default_rng(0)
    for label in ("upright", "across"):
        (folder / label).mkdir(parents=True)
        for number in range(each):
            size, period = random.integers(24, 40), random.integers(3, 6)
            stripes = np.tile(np.arange(size) // period % 2 * 200, (size, 1))
            pixels = (stripes if label == "upright" else stripes.T) + random.integers(
                50, size=stripes.shape
            )
            Image.fromarray(pixels.astype("uint8")).save(
                folder / label / f"{number}.{('JPG', 'png')[number % 2]}"
            )
    return folder
