"""Compiles and runs plans."""
