"""Benchmarks of jcaffe against other frameworks. Run each as ``python -m benchmarks.<name>``."""
