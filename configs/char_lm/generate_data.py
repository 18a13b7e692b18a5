"""Regenerates train.h5 and test.h5: ``python configs/char_lm/generate_data.py``.

Each line fills a template with random words. Its second sentence repeats words of the first, which
a model can predict only by attending to them.
"""

import math
import random
import string
from pathlib import Path

import h5py
import numpy as np

CONTEXT_LENGTH = 64
LINE_COUNTS = {"train": 8000, "test": 512}
WORDS = {
    "woman": ["Ada", "Beth", "Cleo", "Dora", "Eva", "Faye", "Gwen", "Hana", "Iris", "June"],
    "man": ["Karl", "Leo", "Max", "Ned", "Omar", "Paul", "Ravi", "Sam", "Tom", "Vic"],
    "thing": ["book", "cup", "drum", "fork", "hat", "key", "lamp", "map", "pen", "ring"],
    "colour": ["blue", "green", "pink", "red", "tan", "white"],
    "room": ["attic", "barn", "cellar", "hall", "shed", "yard"],
}
TEMPLATES = (
    "{woman} gave {man} a {colour} {thing}. {man} thanked {woman} for the {thing}.",
    "{man} left a {thing} in the {room}. The {thing} is in the {room}.",
    "{woman} has a {colour} {thing}. Her {thing} is {colour}, said {man}.",
    "{man} met {woman} in the {room}. He left, but {woman} stayed there.",
)


def generate_line(rng):
    """Return a random line, and the negative logarithm of its probability."""
    template = rng.choice(TEMPLATES)
    fields = {name for _, name, _, _ in string.Formatter().parse(template) if name}
    line = template.format(**{name: rng.choice(words) for name, words in WORDS.items()}) + "\n"
    return line, math.log(len(TEMPLATES) * math.prod(len(WORDS[name]) for name in fields))


def main():
    rng, used_lines = random.Random(0), set()
    for split in ("test", "train"):
        lines, entropy = [], 0
        while len(lines) < LINE_COUNTS[split]:
            line, line_entropy = generate_line(rng)
            if line not in used_lines:
                lines.append(line)
                entropy += line_entropy
        used_lines.update(lines)
        # A newline also starts each line, so that its first character is predicted too.
        padded = [f"\n{line}".ljust(CONTEXT_LENGTH + 1, "\0").encode() for line in lines]
        codes = np.array(list(map(list, padded)), np.uint8)
        with h5py.File(Path(__file__).with_name(f"{split}.h5"), "w") as file:
            file.create_dataset("data", data=codes[:, :-1], compression="gzip", chunks=(512, 64))
            file.create_dataset("label", data=codes[:, 1:], compression="gzip", chunks=(512, 64))
        print(
            f"{split}: the grammar's entropy is {entropy / len(''.join(lines)):.4f} per character"
        )


if __name__ == "__main__":
    main()
