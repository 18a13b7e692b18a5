"""pytest plugins that tests/conftest.py loads."""
