"""Prints lines that the trained model writes: ``python configs/char_lm/sample_text.py WEIGHTS``."""

import argparse
from pathlib import Path

import numpy as np

import jcaffe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="such as configs/char_lm/char_lm_iter_1000.caffemodel")
    weights_path = parser.parse_args().weights
    net = jcaffe.Net.from_prototxt(Path(__file__).with_name("train_test.prototxt"), stages="deploy")
    predict, rng = net.predictor(*net.load(weights_path)), np.random.default_rng(0)
    codes = np.full((8, net.inputs["data"][1]), ord("\n"), np.uint8)
    # The attention is causal, so the codes after position i do not affect its prediction.
    for i in range(codes.shape[1] - 1):
        rows = np.asarray(predict({"data": codes})["prob"], float)[:, i]
        codes[:, i + 1] = [rng.choice(len(row), p=row / row.sum()) for row in rows]
    for line in codes:
        print(line[1:].tobytes().decode().partition("\n")[0])


if __name__ == "__main__":
    main()
