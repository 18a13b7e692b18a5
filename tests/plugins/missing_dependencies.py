"""Skips tests whose optional dependency is not installed, unless the run requires all of them.

A test needs no guard around an optional import. If collection, setup or the test fails because a
module in `OPTIONAL_MODULES` is not installed, in this process or in a subprocess, it is skipped.

With ``JCAFFE_REQUIRE_REFERENCES=1`` those failures are kept, and `pytest.skip` and
`pytest.importorskip` fail too. Only `pytest.mark.skipif`, for conditions on the platform, skips.
"""

import importlib.util
import os
import re

import pytest

OPTIONAL_MODULES = {
    *("lmdb", "plyvel"),
    *("cv2", "skimage", "imageio", "PIL"),
    *("matplotlib", "pydot"),
    *("onnx", "onnxruntime", "flatbuffers"),
    *("ipykernel", "jupyter_client", "nbclient", "nbformat", "orbax"),
    "torch",
}
# The messages of ModuleNotFoundError and of jcaffe.errors.MissingExtra.
IMPORT_ERROR_PATTERN = re.compile(r"""(?:No module named|needs the module) \\?['"](\w+)""")


def find_missing_modules(report):
    """Return the optional modules that ``report`` names in an import error and that are absent."""
    output = "\n".join([report.longreprtext, report.capstderr, report.caplog])
    names = OPTIONAL_MODULES.intersection(IMPORT_ERROR_PATTERN.findall(output))
    return sorted(name for name in names if importlib.util.find_spec(name) is None)


def update_outcome(report, node):
    """Convert between failed and skipped in the ``report`` of a test or collector ``node``."""
    if os.environ.get("JCAFFE_REQUIRE_REFERENCES"):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if reason not in {
                marker.kwargs.get("reason") for marker in node.iter_markers("skipif")
            }:
                report.outcome = "failed"
                report.longrepr = f"JCAFFE_REQUIRE_REFERENCES forbids this skip: {reason}"
    elif report.failed and (missing_modules := find_missing_modules(report)):
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 1, f"not installed: {', '.join(missing_modules)}")
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return update_outcome((yield), collector)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return update_outcome((yield), item)
