"""Give a fast form to as many sites as a limit allows, leaving the sensitive ones their closer form."""

import math
from collections.abc import Callable, Sequence

from act_rewrite.pipeline.search.entry import Entry

_MOST_GROUPS = 12


def widest_mix(sites: Sequence[str], assess: Callable[[list[str]], Entry]) -> Entry | None:
    """`assess` measures the model in which the given sites have the fast form.

    Sites are ranked by the drift that each group of them causes alone. Bisection then finds how
    many of the least sensitive fit together.
    """
    size = math.ceil(len(sites) / _MOST_GROUPS)
    groups = [list(sites[start : start + size]) for start in range(0, len(sites), size)]
    alone = sorted(((assess(group), group) for group in groups), key=lambda pair: pair[0].rel_l2 or 0)
    tolerant = [(entry, group) for entry, group in alone if entry.eligible]
    if not tolerant:
        return None

    best, fits, too_many = tolerant[0][0], 1, len(tolerant) + 1
    while too_many - fits > 1:
        count = (fits + too_many) // 2
        if (entry := assess([site for _, group in tolerant[:count] for site in group])).eligible:
            best, fits = entry, count
        else:
            too_many = count
    return best
