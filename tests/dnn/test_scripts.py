"""Unmodified scripts, run with ``jcaffe run`` and with their original library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.compare import assert_close

ROOT = Path(__file__).parents[2]
skimage_data = pytest.importorskip("skimage.data")

FACES = """
import json, sys
import numpy as np
from cv2 import dnn

net = dnn.readNet(sys.argv[1] + ".caffemodel", sys.argv[1] + ".prototxt")
net.setPreferableBackend(dnn.DNN_BACKEND_OPENCV)
image = np.load("photos.npz")["arr_0"][..., ::-1]
net.setInput(dnn.blobFromImage(image, 1.0, (160, 160), (104, 117, 123)))
detections = net.forward()
print(json.dumps([row.tolist() for row in detections[0, 0] if row[2] > 0.5]))
"""


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    astronaut = skimage_data.astronaut()
    np.savez("photos.npz", astronaut[:300, 50:400], astronaut[20:231, 130:333])


def run_python(*args):
    env = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": os.path.abspath("cache")}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    process = subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_ssd_face_detector_matches_opencv(cv2, shared):
    Path("faces.py").write_text(FACES)
    script = (
        "faces.py",
        shared / "corpus/ShiqiYu+libfacedetection/models/caffe/yufacedetectnet-open-v1",
    )
    (face,) = json.loads(run_python("-m", "jcaffe", "run", *script))
    left, top, right, bottom = np.multiply(face[3:], [350, 300] * 2)
    assert 110 < left < 150 < 200 < right < 240 and 50 < top < 90 < 150 < bottom < 190
    if hasattr(cv2.dnn, "readNetFromCaffe"):
        assert_close([face], json.loads(run_python(*script)))


def test_mtcnn_matches_caffe_and_reuses_compile_cache(cv2, caffe, shared):
    models = shared / "corpus/kpzhang93+MTCNN_face_detection_alignment/code/codes/MTCNNv2/model"
    script, arguments = ROOT / "benchmarks/mtcnn.py", (models, "photos.npz", "result.json")

    def read_faces():
        return [np.array(boxes) for boxes in json.loads(Path("result.json").read_text())["faces"]]

    def list_cached_programs():
        return {path.name for path in Path("cache").rglob("*-cache")}

    caffe.run_tool("python", script, "caffe", *arguments)
    expected = read_faces()
    assert all(map(len, expected))
    run_python("-m", "jcaffe", "run", script, "dnn", *arguments)
    assert_close(read_faces(), expected)
    programs = list_cached_programs()
    assert programs
    run_python("-m", "jcaffe", "run", script, "dnn", *arguments)
    assert list_cached_programs() == programs
    run_python("-m", "jcaffe", "run", script, "caffe", *arguments)
    assert_close(read_faces(), expected)
