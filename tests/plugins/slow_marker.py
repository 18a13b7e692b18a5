"""Marks tests as ``slow`` by path and by fixture, from the settings in pyproject.toml.

The first rule that applies decides:

1. A test that is marked ``slow``, or uses one of ``slow_fixtures`` even indirectly, is slow.
2. A test that is marked ``fast``, or whose file matches ``fast_paths``, is not.
3. Any other test is slow, so a new test file does not lengthen ``pytest -m "not slow"``.
"""

import pytest


def pytest_addoption(parser):
    parser.addini("fast_paths", "glob patterns of the files in the fast subset", type="linelist")
    parser.addini("slow_fixtures", "fixtures that make a test slow", type="linelist")


def find_fast_files(config):
    """Expand ``fast_paths``. Reject stale patterns, so a renamed file cannot leave the subset."""
    files = set()
    for pattern in config.getini("fast_paths"):
        matches = set(config.rootpath.glob(pattern))
        if not matches:
            raise pytest.UsageError(f'fast_paths: "{pattern}" matches no file')
        files |= matches
    return files


@pytest.hookimpl(tryfirst=True)  # Before -m deselects.
def pytest_collection_modifyitems(config, items):
    fast_files = find_fast_files(config)
    slow_fixtures = set(config.getini("slow_fixtures"))
    for item in items:
        is_selected = item.path in fast_files or item.get_closest_marker("fast")
        if not is_selected or slow_fixtures.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
