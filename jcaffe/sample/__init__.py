"""A bundled subset of Fashion-MNIST for the examples. README.md has the attribution."""

from pathlib import Path

#: Path of the HDF5 file with the training images and labels.
TRAIN = Path(__file__).with_name("train.h5")
#: Path of the HDF5 file with the test images and labels.
TEST = Path(__file__).with_name("test.h5")
#: Class names, indexed by label.
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
