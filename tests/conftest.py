"""Settings and fixtures for every test."""

import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from jcaffe._utils import builtin_loader
from jcaffe.registry import lookup
from jcaffe.schema import declare
from tests.support import real_caffe

pytest_plugins = ["pytester", "tests.plugins.missing_dependencies", "tests.plugins.slow_marker"]

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# Several test processes share one GPU, so none may reserve most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# For the references that tests compute with JAX. A net sets its own precision.
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_configure(config):
    # Subprocesses must neither read nor write the user's compile cache.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache.name


@pytest.fixture(scope="session")
def caffe():
    """Real Caffe: ``caffe.run_python(code, given)`` and ``caffe.run_tool(name, *args)``."""
    if not real_caffe.is_installed():
        pytest.skip("no real Caffe; .ci/install-caffe installs it")
    return real_caffe


@pytest.fixture(scope="session")
def shared():
    """The directory beside the checkout that contains the corpus of public nets."""
    directory = ROOT.parent / "shared"
    if not (directory / "corpus").is_dir():
        pytest.skip("no corpus in ../shared")
    return directory


@pytest.fixture(scope="session")
def graphviz():
    """Skips the test unless Graphviz's ``dot`` is on the PATH."""
    if not shutil.which("dot"):
        pytest.skip("no Graphviz")


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """A temporary working directory in which the relative paths in ``configs/`` resolve."""
    shutil.copytree(
        ROOT / "configs", tmp_path / "configs", ignore=shutil.ignore_patterns("*_iter_*")
    )
    (tmp_path / "jcaffe").mkdir()
    (tmp_path / "jcaffe/sample").symlink_to(ROOT / "jcaffe/sample")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return tmp_path


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def restore_registry():
    """Unregisters the layers and blocks that a test registered."""
    builtin_loader.load_builtin_layers()
    layers = {name: dict(variants) for name, variants in lookup._LAYERS.items()}
    blocks = dict(declare._blocks)
    yield
    for table, entries in ((lookup._LAYERS, layers), (declare._blocks, blocks)):
        table.clear()
        table.update(entries)
