"""Kernels that are tuned for a CPU."""
