"""Choose, from shapes alone, how a grid gets the spectrum of every p.

The costs are nanoseconds on one CPU core, fitted roughly to measurements.
"""

import math
from functools import lru_cache
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxridge._core.types import Shape
from jaxridge._linalg.folding import foldable

# A stage takes about a second to compile. So each further one must save this share of a job that
# takes at least this long.
_LEAST_SAVING, _WORTH_STAGES = 0.05, (1.5e8, 2e9, 2e10, 4e10)
_CANDIDATE_ENDS = 12
# A GPU loops over a batch of direct factorisations, but updates them side by side.
_DIRECT_ON_AN_ACCELERATOR = 8

# Columns for each row from which a grid may be `wide`.
_WIDE = 3
# Updates along the rows hold them all, and cost their number at each step.
_MOST_ROWS_UPDATED = 4096
_MOST_GROUPS = 4


class Plan(NamedTuple):
    ps: tuple[int, ...]
    rank: int  # bounds that of the centred design
    lams: int
    targets: int
    # The distinct p, ascending, in groups whose arrays have one size.
    stages: tuple[tuple[int, ...], ...]
    # Whether each p is factored on its own, rather than updated from the one before.
    direct: bool
    # Whether the columns so outnumber the rows that no P×P array is made.
    wide: bool = False
    # The n asked for, if several were. Then `groups` pairs runs of the distinct ones, ascending,
    # with the plan for their largest, unless the updates run `along_rows`, whose sizes are n.
    ns: tuple[int, ...] | None = None
    groups: tuple[tuple[tuple[int, ...], "Plan"], ...] = ()
    along_rows: "Plan | None" = None

    @property
    def columns(self) -> int:
        return max(self.ps)

    @property
    def sizes(self) -> tuple[int, ...]:
        return sum(self.stages, ())

    @property
    def shape(self) -> Shape:
        """The axes for n and p, which kernels lay out as one."""
        return (len(self.ps),) if self.ns is None else (len(self.ns), len(self.ps))

    @property
    def spectra(self) -> int:
        return math.prod(self.shape)

    @property
    def is_final(self) -> bool:
        """Whether it leaves no draw in doubt."""
        return self.direct and all(plan.direct for _, plan in self.groups)

    def parts(self, rows: int) -> list[tuple[int, np.ndarray | None, "Plan"]]:
        """For each group, how many of a draw's `rows` it reads, its n, and its plan."""
        if self.ns is None:
            return [(rows, None, self)]
        return [(ns[-1], np.array(ns, np.int32), plan) for ns, plan in self.groups]

    def in_one_stage(self) -> "Plan":
        plan = self._replace(stages=(self.sizes,), ns=None, groups=(), along_rows=None)
        if self.ns is None:
            return plan
        walk = self.along_rows and self.along_rows.in_one_stage()
        return plan._replace(
            ns=self.ns, groups=((tuple(sorted(set(self.ns))), plan),), along_rows=walk
        )

    def repair(self) -> "Plan":
        """For draws that another route leaves in doubt."""
        return self._replace(direct=True, along_rows=None).in_one_stage()

    def in_order(self, x: Array, axis: int = 0) -> Array:
        """From `sizes` to `ps`."""
        return _in_order(x, self.ps, axis)

    def flattened(self, x: Array) -> Array:
        """From `(draws, distinct n, sizes)` to `(draws, spectra)` in the order asked for."""
        return lax.collapse(_in_order(self.in_order(x, 2), self.ns or (0,), 1), 1, 3)

    def _stage_cost(self, done: int, last: int, count: int) -> float:
        m, q = foldable(min(last, self.rank)), self.targets
        evaluation = count * self.lams * (m + q * ((m if self.wide else last) + 2) * (0.5 + m / 18))
        if self.wide:
            m = self.rank
            return evaluation + count * (30_000 + m * m * (100 + m / 2)) + last * m * (5 + m / 10)
        if self.direct:
            return evaluation + count * (30_000 + m * m * (100 + m / 10) + last * m * last / 10)
        return evaluation + (last - done) * (2000 + m * m * (9 + (self.columns + q) / 18))

    def cost(self) -> float:
        """Of one draw."""
        if self.along_rows is not None:
            return self.along_rows.cost()
        if self.groups:
            return sum(len(ns) * plan.cost() for ns, plan in self.groups)
        ends = [stage[-1] for stage in self.stages]
        return sum(map(self._stage_cost, [0, *ends], ends, map(len, self.stages)))

    def widest(self) -> tuple[int, int]:
        """The most directions and test rows that a spectrum has."""
        if self.wide:
            return self.rank, self.rank + 2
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
        rows = self.rank * (
            3 * self.columns * self.wide + self.rank * (self.along_rows is not None)
        )
        return rows + 6 * self.spectrum_numbers() + self.lams * sum(self.widest()) * self.targets


def _in_order(x: Array, wanted: tuple[int, ...], axis: int) -> Array:
    distinct = tuple(sorted(set(wanted)))
    return x if wanted == distinct else x.take(np.searchsorted(distinct, wanted), axis)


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
def plan_columns(
    draws: int, rank: int, ps: tuple[int, ...], lams: int, targets: int, nested: bool, cpu: bool
) -> Plan:
    """`nested` says that the penalty acts on each column alone, as the updates need."""
    whole = Plan(ps, rank, lams, targets, (tuple(np.unique(ps).tolist()),), True)
    direct, updated = (_staged(whole._replace(direct=x), draws) for x in (True, False))
    handicap = 1 if cpu else _DIRECT_ON_AN_ACCELERATOR
    return updated if nested and updated.cost() < handicap * direct.cost() else direct


@lru_cache(maxsize=64)
def make_plan(
    draws: int,
    ns: int | tuple[int, ...],
    ps: tuple[int, ...],
    lams: int,
    targets: int,
    *,
    centres: bool,
    nested: bool,
    plain: bool,
    cpu: bool,
) -> Plan:
    """The cheapest route that serves. `plain` rows have equal weights and noise, and no Γ.

    | route         | serves                                   | cost of a spectrum           |
    |---------------|------------------------------------------|------------------------------|
    | `updates`     | a `nested` penalty                       | two products a column        |
    | `grams`       | the same, with three columns a row       | an n×n `eigh`                |
    | `row_updates` | several n at one p, if the rows are plain | two products a row           |
    | `sizes`       | all; it repairs what the others doubt    | a factorisation              |
    """
    distinct = sorted(set(ns)) if isinstance(ns, tuple) else [ns]
    jobs = draws * len(distinct)

    def for_rows(n: int, wide: bool) -> Plan:
        rank = max(n - centres, 1)
        if wide:
            return Plan(ps, rank, lams, targets, (tuple(sorted(set(ps))),), False, True)
        return plan_columns(jobs, rank, ps, lams, targets, nested, cpu)

    plan = for_rows(distinct[-1], False)
    if nested and max(ps) >= _WIDE * plan.rank:
        plan = min(plan, for_rows(distinct[-1], True), key=Plan.cost)
    if not isinstance(ns, tuple):
        return plan
    # Each group is compiled on its own, so only a long job gives the smaller n one.
    groups = [([distinct.pop()], plan)]
    while distinct:
        n = distinct.pop()
        own, cost = for_rows(n, plan.wide).in_one_stage(), groups[-1][1].cost()
        saving = (cost - own.cost()) * draws * (len(distinct) + 1)
        if own.cost() < cost / 2 and saving > _WORTH_STAGES[0] and len(groups) < _MOST_GROUPS:
            groups.append(([], own))
        groups[-1][0].append(n)
    plan = plan._replace(ns=ns, groups=tuple((tuple(x[::-1]), own) for x, own in groups[::-1]))
    if (
        plain
        and len(plan.sizes) == 1
        and not plan.wide
        and centres < min(ns) <= max(ns) <= _MOST_ROWS_UPDATED
    ):
        sizes = tuple(sorted({n - centres for n in ns}))
        walk = _staged(Plan(sizes, plan.widest()[0], lams, targets, (sizes,), False), draws)
        if walk.cost() < plan.cost():
            return plan._replace(along_rows=walk, direct=False)
    return plan
