"""The plugins in tests/plugins, each run on a small generated test suite."""

import pytest

from tests.plugins import missing_dependencies, slow_marker

ABSENT_DEPENDENCY_TESTS = """
import subprocess, sys
import pytest
from jcaffe.errors import import_optional_module

def test_import():
    import absent_extra.submodule

def test_require():
    import_optional_module("absent_extra", "images")

def test_subprocess():
    subprocess.run([sys.executable, "-c", "import absent_extra"], check=True)

def test_importorskip():
    pytest.importorskip("absent_extra")

@pytest.fixture
def reference():
    pytest.skip("no reference")

@pytest.mark.skipif(False, reason="another platform")
def test_fixture(reference):
    pass

@pytest.mark.skipif(True, reason="another platform")
def test_platform():
    pass
"""


@pytest.fixture
def run_suite(pytester, monkeypatch):
    """Runs pytest in a temporary directory, with ``absent_extra`` as an optional module."""
    monkeypatch.delenv("JCAFFE_REQUIRE_REFERENCES", raising=False)
    monkeypatch.setattr(missing_dependencies, "OPTIONAL_MODULES", {"absent_extra", "json"})
    plugins = [missing_dependencies, slow_marker]
    return lambda *args: pytester.runpytest_inprocess(
        "--continue-on-collection-errors", *args, plugins=plugins
    )


@pytest.mark.parametrize(
    ("required", "expected"),
    [("", {"skipped": 8}), ("1", {"failed": 4, "errors": 3, "skipped": 1})],
)
def test_absent_dependency_skips_unless_required(
    run_suite, pytester, monkeypatch, required, expected
):
    monkeypatch.setenv("JCAFFE_REQUIRE_REFERENCES", required)
    pytester.makepyfile(
        test_functions=ABSENT_DEPENDENCY_TESTS,
        test_module_import="import absent_extra",
        test_module_importorskip="import pytest; pytest.importorskip('absent_extra')",
    )
    run_suite().assert_outcomes(**expected)


@pytest.mark.parametrize("statement", ["import undeclared_module", "import json.absent", "1 / 0"])
def test_other_failures_are_not_skipped(run_suite, pytester, statement):
    pytester.makepyfile(test_module=statement, test_function=f"def test_failure(): {statement}")
    run_suite().assert_outcomes(failed=1, errors=1)


def test_fast_subset_follows_paths_fixtures_and_markers(run_suite, pytester):
    pytester.makeini("""
        [pytest]
        markers =
            slow
            fast
        fast_paths = test_listed*.py
        slow_fixtures = reference
    """)
    source = """
        import pytest
        @pytest.fixture
        def reference(): pass
        @pytest.fixture
        def indirect(reference): pass
        def test_unmarked(): pass
        @pytest.mark.fast
        def test_fast(): pass
        @pytest.mark.slow
        def test_slow(): pass
        @pytest.mark.fast
        def test_fixture(indirect): pass
    """
    pytester.makepyfile(test_listed=source, test_other=source)
    output = run_suite("--collect-only", "-q", "-m", "not slow").outlines
    assert [line for line in output if "::" in line] == [
        "test_listed.py::test_unmarked",
        "test_listed.py::test_fast",
        "test_other.py::test_fast",
    ]


def test_stale_fast_path_is_an_error(run_suite, pytester):
    pytester.makeini("[pytest]\nfast_paths = test_renamed.py")
    result = run_suite()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(['*"test_renamed.py" matches no file'])
