"""`config` rejects a class that would silently lack a field."""

import dataclasses

import pytest

import jcaffe


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: None, "must be a class"),
        (dataclasses.make_dataclass("Gain", [("scale", float)]), "remove @dataclass"),
        (type("Gain", (), {"scale": 2.0}), r"annotation, as in scale: float = 2\.0"),
        (
            type("Gain", (), {"sizes": [1], "__annotations__": {"sizes": tuple[int, ...]}}),
            "the default must be a tuple",
        ),
    ],
)
def test_config_names_the_mistake(target, message):
    with pytest.raises(TypeError, match=message):
        jcaffe.config("gain_param")(target)
