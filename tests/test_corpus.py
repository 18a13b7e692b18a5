"""Public nets build or are listed as unsupported, and trained models match the references."""

import collections
import csv
import re
from typing import NamedTuple

import numpy as np
import pytest

from jcaffe import Net, errors, formats
from tests.support import opencv
from tests.support.compare import assert_close
from tests.support.corpus import TRAINED_MODELS

pytestmark = pytest.mark.filterwarnings("ignore::jcaffe.errors.JcaffeWarning")

ANNOTATED_DATA_ERROR = 'unknown layer type "AnnotatedData". It comes from SSD'

# The expected error message of each file that does not build, by path suffix.
EXPECTED_ERRORS = {
    # Deploy nets.
    "faceboxes/deploy.prototxt": 'the engine "faceboxes" or "textboxes" for PriorBox',
    "hed/deploy.prototxt": '"hed" for HED',
    "deploy_rfcn_voc_resnet18-priv-merge.prototxt": 'no module "rpn.proposal_layer"',
    "faster_rcnn_end2end/test.prototxt": 'no module "rpn.proposal_layer"',
    "faster_rcnn_alt_opt/rpn_test.pt": 'no module "rpn.proposal_layer"',
    "pycaffe/linreg.prototxt": 'no module "pyloss"',
    # Training nets.
    "rfcn_voc_resnet18-priv-merge-ohem.prototxt": 'no module "roi_data_layer.layer"',
    "faster_rcnn_end2end/train.prototxt": 'no module "roi_data_layer.layer"',
    "yufacedetectnet-open-v1.train.prototxt": ANNOTATED_DATA_ERROR,
    "MobileNet-SSD/train.prototxt": ANNOTATED_DATA_ERROR,
    "MobileNetSSD_test.prototxt": ANNOTATED_DATA_ERROR,
    "mobilenetv3_voc/test.prototxt": ANNOTATED_DATA_ERROR,
    "faceboxes/train.prototxt": ANNOTATED_DATA_ERROR,
    "/psp_se-resnet50-hik-merge.prototxt": '"ImageSegData". It comes from PSPNet',
    "hed/train_val.prototxt": '"ImageLabelmapData". It comes from HED',
    "sphereface_model.prototxt": '"MarginInnerProduct". It comes from SphereFace',
    "mnist_example/mnist_train_test.prototxt": '"CenterLoss". It comes from caffe-face',
}

# Input shapes for training nets without data. The first key found in the path applies.
DATA_SHAPES = {
    "googlenet": {"data": (2, 3, 224, 224)},
    "siamese": {"pair_data": (2, 2, 28, 28)},
    "mnist": {"data": (2, 1, 28, 28)},
    "lenet": {"data": (2, 1, 28, 28)},
    "cifar": {"data": (2, 3, 32, 32)},
    "VDSR": {"data": (2, 1, 41, 41), "label": (2, 1, 41, 41)},
    "sphereface": {"data": (2, 3, 112, 96)},
    "resnet": {"data": (2, 3, 224, 224)},
    "": {"data": (2, 3, 227, 227)},
}


def read_manifest(shared, *kinds):
    with (shared / "corpus/manifest.tsv").open() as file:
        return [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] in kinds]


def build_net_variants(path, kind):
    """Build a deploy net once, or a training net for each phase and stage that has data."""
    definition = formats.read_net(path)
    if kind == "deploy":
        return [Net(definition)]
    rules = [rule for layer in definition.layer if not layer.bottom for rule in layer.include]
    net_states = {(rule.phase, rule.stage) for rule in rules} or {("TRAIN", ()), ("TEST", ())}
    shapes = next(
        shapes
        for keyword, shapes in DATA_SHAPES.items()
        if keyword in path.as_posix().split("+")[-1]
    )
    return [
        Net(definition, phase, stages=stages, shapes=shapes) for phase, stages in sorted(net_states)
    ]


def test_corpus_nets_build_or_raise_expected_error(shared):
    rows, actual_errors = read_manifest(shared, "deploy", "train"), {}
    for row in rows:
        try:
            nets = build_net_variants(shared / "corpus" / row["path"], row["kind"])
            assert all(net.outputs or net.plan.loss_weights for net in nets), row["path"]
        except errors.Error as error:
            suffixes = (suffix for suffix in EXPECTED_ERRORS if row["path"].endswith(suffix))
            actual_errors[next(suffixes, row["path"])] = str(error)
    assert actual_errors.keys() == EXPECTED_ERRORS.keys(), [
        actual_errors[k] for k in actual_errors - EXPECTED_ERRORS.keys()
    ]
    for suffix, reason in EXPECTED_ERRORS.items():
        assert reason in actual_errors[suffix]

    reasons = collections.Counter(
        next(
            (
                message
                for suffix, message in EXPECTED_ERRORS.items()
                if row["path"].endswith(suffix)
            ),
            "opens",
        )
        for row in read_manifest(shared, "deploy")
    )
    eligible_count = sum(count for message, count in reasons.items() if "no module" not in message)
    assert reasons["opens"] / eligible_count >= 0.95


def test_faceboxes_builds_with_its_prior_box_engine(shared):
    path = shared / "corpus/sfzhang15+FaceBoxes/models/faceboxes/deploy.prototxt"
    net = Net.from_prototxt(path, engines={"PriorBox": "faceboxes"})
    assert net.shapes["mbox_priorbox"] == (1, 2, net.shapes["mbox_loc"][1])


def test_trained_models_match_manifest(shared):
    corpus = shared / "corpus"
    expected = {
        (corpus / row["pairs_with"], corpus / row["path"], row["caffe10"], row["opencv4"])
        for row in read_manifest(shared, "weights")
    }
    manifest_values = {True: "yes", False: "no"}
    assert {
        (*p.get_paths(shared), manifest_values[p.caffe], manifest_values[p.opencv])
        for p in TRAINED_MODELS
    } == expected


class ModelResult(NamedTuple):
    """jcaffe's inputs and outputs for one model, and the path of its re-saved weights."""

    inputs: dict
    blobs: dict
    layer_names: dict
    weights_path: str


@pytest.fixture(scope="module")
def run_model(shared, tmp_path_factory):
    output_directory, results = tmp_path_factory.mktemp("saved"), {}

    def run_cached(pair):
        if pair not in results:
            net, params, state = pair.load_net(shared, engines={"PriorBox": "opencv"})
            inputs, weights_path = (
                pair.create_inputs(shared, net),
                str(output_directory / f"{pair.name}.caffemodel"),
            )
            # Output layers can mask errors: Softmax saturates, and detections are sparse.
            output_nodes = [node for node in net.plan.nodes if set(node.tops) & set(net.outputs)]
            output_names = {blob for node in output_nodes for blob in (*node.tops, *node.bottoms)}
            output_names = [blob for blob in output_names if "@" not in blob and blob not in inputs]
            layer_names = {top: node.spec.name for node in net.plan.nodes for top in node.tops}
            net.save(weights_path, params, state)
            results[pair] = ModelResult(
                inputs,
                net.apply(params, state, inputs, outputs=output_names)[0],
                layer_names,
                weights_path,
            )
        return results[pair]

    return run_cached


# Caffe runs each model with the original and the re-saved weights. Missing layers use NumPy.
CAFFE_SCRIPT = """
class Axpy(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(*self.compute_top(bottom).shape)
    def forward(self, bottom, top): top[0].data[...] = self.compute_top(bottom)
    def compute_top(self, bottom):
        return self.compute(*[bottom[i].data for i in range(len(bottom))])
    def compute(self, a, x, y): return a.reshape(x.shape[:2] + (1, 1)) * x + y

class CropCenter(Axpy):
    def compute(self, x):
        trims = map(int, self.param_str.split())
        return x[tuple(slice(trim, size - trim) for trim, size in zip(trims, x.shape))]

result = {}
for name, (text, files, inputs, output_names) in given.items():
    open("net.prototxt", "w").write(text)
    for weights_source, weights in files.items():
        net = caffe.Net("net.prototxt", caffe.TEST, weights=weights)
        for blob, value in inputs.items():
            net.blobs[blob].reshape(*value.shape)
            net.blobs[blob].data[...] = value
        net.forward()
        result[name, weights_source] = {blob: net.blobs[blob].data.copy() for blob in output_names}
"""


def convert_to_stock_caffe(text, inputs):
    """Rewrite a prototxt for stock Caffe: Data becomes Input, and fork layers are replaced."""

    def format_python_param(name, settings=""):
        return f'python_param {{ module: "__main__" layer: "{name}" param_str: "{settings}" }}'

    def replace_crop_param(match):
        return format_python_param("CropCenter", " ".join(re.findall(r"\d+", match[1])))

    text = text.replace('"DepthwiseConvolution"', '"Convolution"')
    text = text.replace('"Axpy"', f'"Python" {format_python_param("Axpy")}').replace(
        '"CropCenter"', '"Python"'
    )
    text = re.sub(r"crop_center_param {(.*?)}", replace_crop_param, text, flags=re.S)
    if '"Data"' in text:
        shapes = " ".join(f"shape {{ dim: {list(x.shape)} }}" for x in inputs.values())
        text = text.replace('"Data"', f'"Input" input_param {{ {shapes} }}')
    return text


# Caffe cannot parse SSD's blocks, and aborts on float16 weights unless jcaffe re-saves them.
CAFFE_RUNS = [(pair, "original") for pair in TRAINED_MODELS if pair.caffe or not pair.opencv]
CAFFE_RUNS += [(pair, "resaved") for pair, _ in CAFFE_RUNS]
CAFFE_RUNS += [(pair, "resaved") for pair in TRAINED_MODELS if pair.name == "float16_finemapping"]


def get_test_id(value):
    return getattr(value, "name", value)


@pytest.fixture(scope="module")
def caffe_outputs(caffe, shared, run_model, tmp_path_factory):
    jobs = {}
    for pair, weights_source in CAFFE_RUNS:
        (prototxt, weights), result = pair.get_paths(shared), run_model(pair)
        text = convert_to_stock_caffe(prototxt.read_text(), result.inputs)
        job = jobs.setdefault(pair.name, (text, {}, result.inputs, list(result.blobs)))
        job[1][weights_source] = (
            result.weights_path if weights_source == "resaved" else str(weights)
        )
    return caffe.run_python(CAFFE_SCRIPT, jobs, cwd=tmp_path_factory.mktemp("caffe"))


@pytest.mark.parametrize(("pair", "weights_source"), CAFFE_RUNS, ids=get_test_id)
def test_outputs_match_caffe(pair, weights_source, run_model, caffe_outputs):
    assert_close(run_model(pair).blobs, caffe_outputs[pair.name, weights_source], 1e-4)


OPENCV_RUNS = [
    (pair, weights_source)
    for pair in TRAINED_MODELS
    if pair.opencv
    for weights_source in ("original", "resaved")
]
OPENCV_RUNS += [(pair, "resaved") for pair in TRAINED_MODELS if pair.name == "cifar10_full_hdf5"]


@pytest.mark.parametrize(("pair", "weights_source"), OPENCV_RUNS, ids=get_test_id)
def test_outputs_match_opencv(pair, weights_source, shared, run_model):
    (prototxt, weights), result = pair.get_paths(shared), run_model(pair)
    net = opencv.read_net(prototxt, result.weights_path if weights_source == "resaved" else weights)
    for name, value in result.inputs.items():
        net.setInput(value, name)
    opencv_outputs = net.forward([result.layer_names[blob] for blob in result.blobs])
    for (name, blob), expected in zip(result.blobs.items(), opencv_outputs, strict=True):
        if name == "detection_out":  # OpenCV pads to keep_top_k with zeros.
            blob, expected = (
                rows[0, 0][rows[0, 0, :, 2] > 0] for rows in (np.array(blob), expected)
            )
            assert len(blob) > 10
        assert_close(np.squeeze(blob), np.squeeze(expected), 1e-4, name)
