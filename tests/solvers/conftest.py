import pytest

from jcaffe import Solver
from tests.support.training import LINEAR_NET, SGD_SETTINGS, write_problem


@pytest.fixture
def make_solver(tmp_path, monkeypatch):
    """Return a factory of solvers for the small test problem, which runs in ``tmp_path``."""
    monkeypatch.chdir(tmp_path)

    def make_solver(settings="", net=LINEAR_NET, data=None, base=SGD_SETTINGS, **options):
        write_problem(tmp_path, base + settings, net, data)
        return Solver.from_prototxt("solver.prototxt", **options)

    return make_solver
