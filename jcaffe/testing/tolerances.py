"""The default tolerances of a gradient check for each precision, and a caller's overrides."""

import dataclasses
import math
import numbers
from typing import NamedTuple

from jcaffe.errors import NetError


class Tolerances(NamedTuple):
    """The relative step size, each reference's relative tolerance, and the absolute tolerance."""

    step: float
    autodiff: float
    differences: float
    absolute: float = 0.0


FLOAT64 = Tolerances(step=1e-6, autodiff=1e-9, differences=1e-6)
FLOAT32 = Tolerances(step=2e-3, autodiff=1e-4, differences=2e-3)


@dataclasses.dataclass(frozen=True)
class ToleranceOverrides:
    """The ``rtol``, ``atol`` and ``step_size`` arguments of a check. None selects the default."""

    rtol: float | None = None
    atol: float | None = None
    step_size: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (
                isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
            ):
                raise NetError(f"{name} must be a finite, non-negative number, not {value!r}")
        if self.step_size == 0:
            raise NetError("step_size must be positive, not 0")

    def override_tolerances(self, defaults: Tolerances) -> Tolerances:
        """Return ``defaults`` with each value that the caller has set."""
        relative = defaults[1:3] if self.rtol is None else (self.rtol, self.rtol)
        return Tolerances(self.step_size or defaults.step, *relative, self.atol or 0.0)

    def loosen_tolerance(self, default: float) -> float:
        """Return ``rtol`` if it exceeds ``default``, a tolerance that only allows for rounding."""
        return max(default, self.rtol or 0)


NO_OVERRIDES = ToleranceOverrides()
