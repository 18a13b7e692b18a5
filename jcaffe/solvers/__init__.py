"""Training: `Solver`, and Caffe's update rules and rate policies for use with optax."""

from jcaffe.solvers.history import History, Record, read_log
from jcaffe.solvers.rules import adadelta, adagrad, adam, nesterov, rmsprop, sgd
from jcaffe.solvers.schedules import schedule
from jcaffe.solvers.signals import Signals
from jcaffe.solvers.solver import Solver
from jcaffe.solvers.stepping import Run

__all__ = [
    "History",
    "Record",
    "Run",
    "Signals",
    "Solver",
    "adadelta",
    "adagrad",
    "adam",
    "nesterov",
    "read_log",
    "rmsprop",
    "schedule",
    "sgd",
]
