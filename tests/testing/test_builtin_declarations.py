"""Built-in layers without a gradient pass the checks of their layouts and declarations too."""

from jcaffe.testing import check_layer
from tests.layers.test_registry import (
    CASES,
    define_layer_with_tops,
    get_case_layer,
    parametrize_cases,
)


@parametrize_cases([case for case in CASES if not get_case_layer(case).differentiable])
def test_non_differentiable_layer_passes(case):
    assert check_layer(
        define_layer_with_tops(case), *case.bottoms, train=case.train, engine=case.engine
    ).ok
