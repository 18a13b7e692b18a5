"""MTCNN's three stages, written as a pycaffe or cv2.dnn user would. It does not import jcaffe.

    python mtcnn.py caffe|dnn MODEL_DIRECTORY PHOTOS.npz RESULT.json

The result holds each photograph's faces and the seconds spent in the three nets.
"""

import json
import os
import sys
import time

import numpy as np

MIN_FACE_SIZE, PYRAMID_SCALE_FACTOR = 20, 0.709
THRESHOLDS = (0.6, 0.7, 0.7)
REGRESSION_BLOBS = ("conv4-2", "conv5-2", "conv6-2")


def load_pycaffe_stage(stem, regression):
    import caffe

    net = caffe.Net(stem + ".prototxt", stem + ".caffemodel", caffe.TEST)

    def run_forward(batch):
        net.blobs["data"].reshape(*batch.shape)
        net.blobs["data"].data[...] = batch
        out = net.forward()
        return out["prob1"], out[regression]

    return run_forward


def load_dnn_stage(stem, regression):
    import cv2

    net = cv2.dnn.readNetFromCaffe(stem + ".prototxt", stem + ".caffemodel")

    def run_forward(batch):
        net.setInput(batch)
        return net.forward("prob1"), net.forward(regression)

    return run_forward


def crop_and_resize(image, box, height, width):
    """Resample ``box`` of ``image`` to (3, height, width), with nearest-neighbour interpolation."""
    top, left, bottom, right = box
    rows = (top + (np.arange(height) + 0.5) * (bottom - top) / height).astype(int)
    columns = (left + (np.arange(width) + 0.5) * (right - left) / width).astype(int)
    return image.take(rows, 1, mode="clip").take(columns, 2, mode="clip")


def suppress_non_maxima(boxes, max_iou):
    """Apply non-maximum suppression to rows of (top, left, bottom, right, score)."""
    boxes, kept = boxes[np.argsort(-boxes[:, 4].round(3), kind="stable")], []
    while len(boxes):
        kept.append(boxes[0])
        sides = np.minimum(boxes[0, 2:4], boxes[:, 2:4]) - np.maximum(boxes[0, :2], boxes[:, :2])
        intersections, areas = sides.clip(0).prod(1), (boxes[:, 2:4] - boxes[:, :2]).prod(1)
        boxes = boxes[1:][(intersections <= max_iou * (areas + areas[0] - intersections))[1:]]
    return np.reshape(kept, (-1, 5))


def refine_boxes(boxes, scores, offsets, threshold):
    """Apply the regression ``offsets``, and return the boxes with scores above ``threshold``."""
    moved = boxes[:, :4] + offsets * np.tile(boxes[:, 2:4] - boxes[:, :2], 2)
    return np.column_stack([moved, scores])[scores > threshold]


def expand_to_squares(boxes):
    centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
    half_sides = (boxes[:, 2:4] - boxes[:, :2]).max(1, keepdims=True) / 2
    return np.hstack([centres - half_sides, centres + half_sides]).round()


def detect_faces(stages, photo):
    """Return the faces, as (x, y, x, y, score) rows, and the seconds spent in the nets."""
    # The nets were trained in MATLAB, so they take images transposed.
    image, seconds = (photo.T.astype(np.float32, order="C") - 127.5) / 128, []

    def run_stage(stage, batch):
        start = time.perf_counter()
        scores, offsets = stages[stage](batch)
        seconds.append(time.perf_counter() - start)
        return scores[:, 1], offsets

    candidates, scale = [], 12 / MIN_FACE_SIZE
    while min(image.shape[1:]) * scale >= 12:
        height, width = (int(np.ceil(side * scale)) for side in image.shape[1:])
        scores, offsets = run_stage(
            0, crop_and_resize(image, (0, 0, *image.shape[1:]), height, width)[None]
        )
        rows, columns = np.nonzero(scores[0] > THRESHOLDS[0])
        corners = 2 * np.column_stack([rows, columns])
        boxes = np.hstack([corners, corners + 12]) / scale
        boxes = refine_boxes(boxes, scores[0, rows, columns], offsets[0, :, rows, columns], 0)
        candidates.append(suppress_non_maxima(boxes, 0.5))
        scale *= PYRAMID_SCALE_FACTOR
    boxes = suppress_non_maxima(np.concatenate(candidates), 0.7)
    for stage, side in ((1, 24), (2, 48)):
        if len(boxes):
            boxes = expand_to_squares(boxes)
            scores, offsets = run_stage(
                stage, np.stack([crop_and_resize(image, box, side, side) for box in boxes])
            )
            boxes = suppress_non_maxima(
                refine_boxes(boxes, scores, offsets, THRESHOLDS[stage]), 0.7
            )
    return boxes, sum(seconds)


def main(interface, model_directory, photos_path, result_path):
    start = time.perf_counter()
    load_stage = load_pycaffe_stage if interface == "caffe" else load_dnn_stage
    stems = [os.path.join(model_directory, f"det{number}") for number in (1, 2, 3)]
    stages = [load_stage(stem, name) for stem, name in zip(stems, REGRESSION_BLOBS)]  # noqa: B905
    load_seconds = time.perf_counter() - start
    faces, seconds = zip(*(detect_faces(stages, photo) for photo in np.load(photos_path).values()))  # noqa: B905
    with open(result_path, "w") as file:
        json.dump(
            {"loading": load_seconds, "seconds": seconds, "faces": [f.tolist() for f in faces]},
            file,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
