"""Kernels that call XLA's own operators, and run on every platform."""
