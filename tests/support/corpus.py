"""The corpus's trained nets, each with a realistic input.

``shared`` is the directory that the fixture of that name returns.
"""

import dataclasses
import warnings

import numpy as np
import pytest

from jcaffe import Net
from jcaffe.errors import JcaffeWarning

PHOTO = "BVLC+caffe/examples/images/cat.jpg"


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """A net and its weights, both in ``directory``.

    The input is ``(pixels - mean) * scale``. ``shape`` replaces a data layer, or reduces an
    expensive input. ``caffe`` and ``opencv`` indicate whether that library can run the files
    unmodified.
    """

    name: str
    directory: str
    prototxt: str
    weights: str
    mean: float = 127.5
    scale: float = 1 / 128
    shape: tuple[int, ...] | None = None
    caffe: bool = True
    opencv: bool = True

    def get_paths(self, shared):
        """Return the paths of the prototxt and the weights."""
        return tuple(shared / "corpus" / self.directory / f for f in (self.prototxt, self.weights))

    def load_net(self, shared, **options):
        """Return ``(net, params, state)``."""
        prototxt, weights = self.get_paths(shared)
        with warnings.catch_warnings(action="ignore", category=JcaffeWarning):
            net = Net.from_prototxt(prototxt, shapes=self.shape and {"data": self.shape}, **options)
            return net, *net.load(weights)

    def create_inputs(self, shared, net):
        """Return the photo at each input size, flipped in every second item. Labels are 0."""
        cv2 = pytest.importorskip("cv2")
        photo, inputs = cv2.imread(str(shared / "corpus" / PHOTO)), {}
        for name, shape in net.inputs.items():
            inputs[name] = np.zeros(shape, np.float32)
            if len(shape) == 4:
                planes = cv2.resize(photo, shape[:1:-1]).transpose(2, 0, 1)[np.arange(shape[1]) % 3]
                inputs[name][:] = (planes - self.mean) * self.scale
                inputs[name][1::2] = inputs[name][1::2, ..., ::-1]
        return inputs


_MTCNN = "kpzhang93+MTCNN_face_detection_alignment/code/codes/MTCNNv2/model"
_FACES = "Linzaer+Ultra-Light-Fast-Generic-Face-Detector-1MB/caffe/model"
_PLATES = "szad670401+HyperLPR/Prj-Linux/lpr/model"
_WAIFU = "lltcggie+waifu2x-caffe/bin/models"
_ARM = ("ARM-software+ML-examples/cmsisnn-cifar10/models", "cifar10_m4_train_test.prototxt")
_CIFAR = "everpeace+caffe/examples/cifar10"
_UNIT_RANGE = {"mean": 0, "scale": 1 / 255}


def _create_model_from_stem(name, directory, stem, **settings):
    return TrainedModel(name, directory, f"{stem}.prototxt", f"{stem}.caffemodel", **settings)


TRAINED_MODELS = [
    *(_create_model_from_stem(f"mtcnn_det{i}", _MTCNN, f"det{i}") for i in (1, 2, 3, 4)),
    _create_model_from_stem("rfb_320", f"{_FACES}/RFB-320", "RFB-320", caffe=False),
    _create_model_from_stem("slim_320", f"{_FACES}/Slim-320", "slim-320", caffe=False),
    _create_model_from_stem(
        "yufacedetectnet",
        "ShiqiYu+libfacedetection/models/caffe",
        "yufacedetectnet-open-v1",
        scale=1,
        caffe=False,
    ),
    _create_model_from_stem(
        "mininet_ssd", _PLATES, "mininet_ssd_v1", shape=(1, 3, 192, 256), caffe=False
    ),
    _create_model_from_stem(
        "float16_finemapping", _PLATES, "HorizonalFinemapping", **_UNIT_RANGE, caffe=False
    ),
    TrainedModel(
        "tusimple_lanes",
        "eric612+MobileNet-YOLO/models/tusimple",
        "mobilenet_yolov3_lite_deploy.prototxt",
        "mobilenet_yolov3_lite_deploy_iter_50000.caffemodel",
        shape=(1, 3, 96, 128),
        caffe=False,
        opencv=False,
    ),
    TrainedModel(
        "waifu2x_upresnet10",
        f"{_WAIFU}/upresnet10",
        "scale2.0x_model.prototxt",
        "scale2.0x_model.json.caffemodel",
        **_UNIT_RANGE,
        caffe=False,
        opencv=False,
    ),
    TrainedModel(
        "waifu2x_srcnn",
        f"{_WAIFU}/photo",
        "srcnn.prototxt",
        "scale2.0x_model.json.caffemodel",
        **_UNIT_RANGE,
        opencv=False,
    ),
    *(
        TrainedModel(name, *_ARM, weights, scale=1, shape=(2, 3, 32, 32), opencv=False)
        for name, weights in (
            ("arm_cifar_hdf5", "cifar10_m4_iter_70000.caffemodel.h5"),
            ("arm_cifar_quantized", "quantized_cifar10_m4_iter_70000.caffemodel"),
        )
    ),
    *(
        TrainedModel(
            f"v1_{stem}", _CIFAR, f"{stem}.prototxt", f"{stem}_iter_{n}.caffemodel", scale=1
        )
        for stem, n in (("cifar10_quick", 5000), ("cifar10_full", 70000))
    ),
    TrainedModel(
        "cifar10_full_hdf5",
        "BXuan694+Caffe/examples/cifar10",
        "cifar10_full.prototxt",
        "cifar10_full_iter_60000.caffemodel.h5",
        scale=1,
        opencv=False,
    ),
    TrainedModel(
        "lenet",
        "JachinShen+deploy-pycaffe",
        "lenet_deploy.prototxt",
        "lenet_iter_10000.caffemodel",
        **_UNIT_RANGE,
    ),
    TrainedModel(
        "vdsr",
        "huangzehao+caffe-vdsr/Train",
        "VDSR_net_deploy.prototxt",
        "VDSR_Adam.caffemodel",
        **_UNIT_RANGE,
        shape=(1, 1, 41, 37),
    ),
]
