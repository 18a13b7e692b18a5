"""Forward passes on NumPy arrays, shared by the pycaffe and cv2.dnn interfaces."""

from jcaffe.frontend.process import prepare_process
from jcaffe.frontend.runner import Runner

__all__ = ["Runner", "prepare_process"]
