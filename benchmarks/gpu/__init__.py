"""The GPU benchmark: jcaffe beside eager and compiled PyTorch. See `__main__` for the command."""
