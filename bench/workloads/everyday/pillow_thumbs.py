"""Pillow decodes, crops and resizes; NumPy normalises the batch."""

import io

import numpy as np
from PIL import Image, ImageFilter


def build(threads):
    rng = np.random.default_rng(0)
    files = []
    for height, width in (1200, 1600), (900, 900), (2000, 1500):
        image = Image.fromarray(rng.integers(0, 255, (height, width, 3), np.uint8))
        image.filter(ImageFilter.BoxBlur(4)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())

    def step(i):
        batch = []
        for data in files * 3:
            image = Image.open(io.BytesIO(data)).convert("RGB").transpose(Image.FLIP_LEFT_RIGHT)
            image = image.crop((i % 5, 0, image.width, image.height)).resize(
                (448, 448), Image.BILINEAR
            )
            batch.append(np.asarray(image, np.float32) / 255)
        batch = np.stack(batch)
        return float(np.abs(batch - batch.mean((0, 1, 2))).sum())

    return step
