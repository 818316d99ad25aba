"""An OpenCV augmentation pipeline over photographs of mixed sizes."""

import cv2
import numpy as np


def build(threads):
    cv2.setNumThreads(threads)
    rng = np.random.default_rng(0)
    noise = [
        rng.integers(0, 255, (h, w, 3), np.uint8)
        for h, w in ((1080, 1920), (720, 1280), (1500, 2000))
    ]
    files = [cv2.imencode(".jpg", cv2.blur(image, (9, 9)))[1] for image in noise]

    def step(i):
        total = 0.0
        for data in files * 2:
            image = cv2.GaussianBlur(cv2.imdecode(data, cv2.IMREAD_COLOR), (5, 5), 0)
            edges = cv2.Canny(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), 5, 15 + i % 3)
            small = cv2.resize(image, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
            total += float((small.astype(np.float32) / 255 - 0.5).std()) + int(edges.sum())
        return total

    return step
