"""Synthetic data with the sizes of ImageNet's, written to the working directory."""

import cv2
import numpy as np

from jcaffe import data

PHOTO_COUNT = 64
RESIZED_SIDE = 256


def write_photos():
    """Write JPEG files of 500 x 375 and about 100 kB. Returns their paths and resized pixels."""
    rng, paths, images = np.random.default_rng(0), [], []
    for index in range(PHOTO_COUNT):
        photo = cv2.resize(rng.integers(0, 256, (75, 100, 3), np.uint8), (500, 375))
        paths.append(f"photo{index}.jpg")
        cv2.imwrite(paths[-1], photo)
        images.append(cv2.resize(photo, (RESIZED_SIDE, RESIZED_SIDE)))
    return paths, images


def write_lmdb(path, images, record_count, *, encoded=False):
    """Write an LMDB that repeats the (H, W, C) ``images``, as pixels or as JPEG, with 10 labels."""
    contents = [
        cv2.imencode(".jpg", image)[1].tobytes() if encoded else image.transpose(2, 0, 1).copy()
        for image in images
    ]
    with data.write_database(path) as put:
        for index in range(record_count):
            put(f"{index:08d}", contents[index % len(contents)], index % 10)
