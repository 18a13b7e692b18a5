"""PyTorch's DataLoader over Caffe's sources, with the PIL and tensor calls of torchvision."""

import functools
import io
import random
from pathlib import Path

import lmdb
import numpy as np
import torch
from PIL import Image

from jcaffe.schema import stored
from jcaffe.schema.descriptors import get_standalone_class


class ImageDataset(torch.utils.data.Dataset):
    """An LMDB or an image list, repeated so that no epoch ends during a measurement."""

    def __init__(self, source, transform, resized_side):
        self.source, self.transform, self.resized_side = source, transform, resized_side
        self.mean, self.datum_class = (
            torch.tensor(transform.offset),
            get_standalone_class(stored.Datum),
        )

    def __len__(self):
        return 10**9

    @functools.cached_property
    def environment(self):  # Opened in each worker.
        return lmdb.open(self.source, readonly=True, lock=False)

    @functools.cached_property
    def entries(self):
        if not self.source.endswith("lmdb"):
            return [line.split() for line in Path(self.source).read_text().splitlines()]
        with self.environment.begin() as transaction:
            return list(transaction.cursor().iternext(values=False))

    def __getitem__(self, index):
        image, label = self.load_image(self.entries[index % len(self.entries)])
        size, is_flipped = self.transform.crop_size, random.random() < 0.5
        top, left = (random.randint(0, self.resized_side - size) for _ in range(2))
        if isinstance(image, torch.Tensor):
            image = image[:, top : top + size, left : left + size]
            image = image.flip(-1) if is_flipped else image
        else:
            image = image.crop((left, top, left + size, top + size))
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_flipped else image
            image = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return image.float().sub_(self.mean).mul_(self.transform.scale), label

    def load_image(self, entry):
        if not self.source.endswith("lmdb"):
            image = Image.open(entry[0]).convert("RGB")
            return image.resize((self.resized_side,) * 2, Image.Resampling.BILINEAR), int(entry[1])
        with self.environment.begin(buffers=True) as transaction:
            datum = self.datum_class.FromString(transaction.get(entry))
        if datum.encoded:
            return Image.open(io.BytesIO(datum.data)).convert("RGB"), datum.label
        pixels = torch.frombuffer(bytearray(datum.data), dtype=torch.uint8)
        return pixels.view(datum.channels, datum.height, datum.width), datum.label


def open_data_loader(source, batch_size, worker_count, transform, resized_side):
    """Return an iterator of ``(images, labels)``."""
    dataset = ImageDataset(source, transform, resized_side)
    return iter(
        torch.utils.data.DataLoader(dataset, batch_size, num_workers=worker_count, timeout=20)
    )
