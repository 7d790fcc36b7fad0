"""Choose, from shapes alone, how a grid gets the spectrum of every p.

The costs are nanoseconds on one CPU core, fitted roughly to measurements.
"""

from functools import lru_cache
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxridge._folding import foldable

# A stage takes about a second to compile. So each further one must save this share of a job that
# takes at least this long.
_LEAST_SAVING, _WORTH_STAGES = 0.05, (1.5e8, 2e9, 2e10, 4e10)
_CANDIDATE_ENDS = 12
# A GPU loops over a batch of direct factorisations, but updates them side by side.
_DIRECT_ON_AN_ACCELERATOR = 8


class Plan(NamedTuple):
    ps: tuple[int, ...]
    rank: int  # bounds that of the centred design
    lams: int
    targets: int
    # The distinct p, ascending, in groups whose arrays have one size.
    stages: tuple[tuple[int, ...], ...]
    # Whether each p is factored on its own, rather than updated from the one before.
    direct: bool

    @property
    def columns(self) -> int:
        return max(self.ps)

    @property
    def sizes(self) -> tuple[int, ...]:
        return sum(self.stages, ())

    def in_one_stage(self) -> "Plan":
        return self._replace(stages=(self.sizes,))

    def repair(self) -> "Plan":
        """For draws that the updates leave in doubt."""
        return self.in_one_stage()._replace(direct=True)

    def in_order(self, x: Array, axis: int = 0) -> Array:
        """From `sizes` to `ps`."""
        return x if self.ps == self.sizes else x.take(np.searchsorted(self.sizes, self.ps), axis)

    def _stage_cost(self, done: int, last: int, count: int) -> float:
        m, q = foldable(min(last, self.rank)), self.targets
        evaluation = count * self.lams * (m + q * (last + 2) * (0.5 + m / 18))
        if self.direct:
            return evaluation + count * (30_000 + m * m * (100 + m / 10) + last * m * last / 10)
        return evaluation + (last - done) * (2000 + m * m * (9 + (self.columns + q) / 18))

    def cost(self) -> float:
        """Of one draw."""
        ends = [stage[-1] for stage in self.stages]
        return sum(map(self._stage_cost, [0, *ends], ends, map(len, self.stages)))

    def widest(self) -> tuple[int, int]:
        """The most directions and test rows that a spectrum has."""
        return min(self.columns, self.rank), self.columns + 2

    def spectrum_numbers(self) -> int:
        """Roughly the size of one p's spectrum."""
        m, r = self.widest()
        return (r + 4) * (m + self.targets) + m * self.targets

    def basis_numbers(self) -> int:
        """The size of the singular vectors of every p."""
        m = self.widest()[0]
        return len(self.ps) * m * (m + self.columns)

    def numbers(self) -> int:
        """Roughly the size of one draw's working arrays."""
        m = min(self.columns, self.rank)
        return 6 * self.spectrum_numbers() + self.lams * (m + self.columns) * self.targets


def _staged(plan: Plan, draws: int) -> Plan:
    sizes = plan.sizes
    # A stage may as well run on to the end of its padding.
    full = [i for i in range(1, len(sizes)) if foldable(sizes[i - 1]) < sizes[i]]
    places = full[:: len(full) // _CANDIDATE_ENDS + 1]
    for count, least in enumerate(_WORTH_STAGES[: len(places)], 1):
        if plan.cost() * draws < least:
            break
        cuts = (pairwise((0, *cut, len(sizes))) for cut in combinations(places, count))
        options = (plan._replace(stages=tuple(sizes[i:j] for i, j in cut)) for cut in cuts)
        best = min(options, key=Plan.cost)
        if best.cost() > (1 - _LEAST_SAVING) * plan.cost():
            break
        plan = best
    return plan


@lru_cache(maxsize=64)
def make_plan(
    draws: int, rank: int, ps: tuple[int, ...], lams: int, targets: int, nested: bool, cpu: bool
) -> Plan:
    """`nested` says that the penalty acts on each column alone, as the updates need."""
    whole = Plan(ps, rank, lams, targets, (tuple(np.unique(ps).tolist()),), True)
    direct, updated = (_staged(whole._replace(direct=x), draws) for x in (True, False))
    handicap = 1 if cpu else _DIRECT_ON_AN_ACCELERATOR
    return updated if nested and updated.cost() < handicap * direct.cost() else direct
