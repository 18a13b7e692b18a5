import itertools

import jax
import pytest

import jcaffe.pycaffe
from jcaffe.backends.cpu import workspace
from jcaffe.pycaffe import buffer_reuse


@pytest.fixture
def make_net(tmp_path):
    """A function that creates a pycaffe net from prototxt text."""
    counter = itertools.count()

    def create_net(text, phase=jcaffe.pycaffe.TEST, **options):
        path = tmp_path / f"net{next(counter)}.prototxt"
        path.write_text(text)
        return jcaffe.pycaffe.Net(path, phase, **options)

    return create_net


@pytest.fixture
def forced_buffer_reuse(monkeypatch):
    """Enables buffer reuse in solver steps for weights of any size."""
    monkeypatch.setattr(buffer_reuse, "MIN_REUSED_SIZE", 0)
    monkeypatch.setattr(workspace, "MIN_WORKSPACE_ELEMENTS", 0)


@pytest.fixture
def uploaded_shapes(monkeypatch):
    """The shapes of the arrays that are subsequently copied to the device."""
    shapes, device_put = [], jax.device_put
    monkeypatch.setattr(
        jax, "device_put", lambda x, *a: shapes.append(x.shape) or device_put(x, *a)
    )
    return shapes
