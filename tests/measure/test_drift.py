import math

import numpy as np
import pytest

from act_rewrite.measure.drift.tally import Tally
from tests.helpers import noise

NAN, INF = math.nan, math.inf


def over(expected, actual, **settings):
    tally = Tally("y", **settings)
    for a, b in zip(expected, actual, strict=True):
        tally.add(a, b)
    return tally.result()


def of(a, b, **settings):
    return over([a], [b], **settings)


def test_figures_are_pooled_over_samples():
    a = noise(4, 6, 9)
    b = a + noise(4, 6, 9, seed=1) / 4
    output = over(a, b)
    norm, gap = np.linalg.norm, np.abs(a - b)
    assert (output.max_abs, output.mean_abs, output.rel_l2, output.cosine, output.top1) == pytest.approx(
        (
            gap.max(),
            gap.mean(),
            norm(gap) / norm(a),
            (a * b).sum() / norm(a) / norm(b),
            (a.argmax(-1) == b.argmax(-1)).mean(),
        )
    )


@pytest.mark.parametrize("values", [noise(9), np.zeros(3), np.full(3, 1e300), np.float16([6e4, -6e4])])
def test_equal_outputs_have_no_drift(values):
    output = of(values, values)
    assert (output.max_abs, output.rel_l2, output.cosine) == (0, 0, 1)


def test_any_change_to_a_zero_reference_is_infinitely_large():
    assert of(np.zeros(2), np.ones(2)).rel_l2 == INF


@pytest.mark.parametrize(
    ("a", "b", "new", "old"),
    [
        (1, NAN, 1, 0),
        (1, -INF, 1, 0),
        (NAN, NAN, 0, 1),
        (-INF, -INF, 0, 1),
        (INF, -INF, 1, 1),
        (-INF, NAN, 1, 1),
        (-INF, -200, 0, 1),
    ],
)
def test_only_new_nans_and_infinities_count_as_new(a, b, new, old):
    output = of(np.array([2.0, a]), np.array([2.5, b]))
    assert (output.new_nonfinite, output.reference_nonfinite, output.max_abs) == (new, old, 0.5)


@pytest.mark.parametrize(
    ("a", "b", "max_abs"),
    [
        (np.uint8([1, 2, 3, 4]), np.uint8([1, 2, 3, 9]), 5),
        (np.array([True] * 4), np.array([True, True, True, False]), 1),
        (np.array([*"abcd"], object), np.array([*"abcx"], object), 1),
    ],
)
def test_discrete_outputs_report_the_share_that_is_equal(a, b, max_abs):
    output = of(a, b)
    assert (output.discrete, output.top1, output.max_abs) == (True, 0.75, max_abs)


def test_sequences_and_maps_are_compared_item_by_item():
    assert of([np.ones(2), np.ones(3)], [np.ones(2), np.full(3, 1.5)]).max_abs == 0.5
    assert of([{"cat": 0.75, "dog": 0.25}], [{"dog": 0.75, "cat": 0.25}]).top1 == 0
    assert of([np.ones(2)], []).mismatch == "changed from 1 tensors to 0"


def test_a_changed_shape_is_not_broadcast_away():
    assert of(np.ones(3), np.ones((1, 3))).mismatch == "changed shape from [3] to [1, 3]"


@pytest.mark.parametrize(
    ("values", "flat"),
    [
        (noise(2, 50), False),
        (noise(2, 50) * 1e-6, True),
        (np.full((2, 50), 3.0), True),
        (np.eye(2, 50_000), False),
    ],
)
def test_a_reference_that_hides_drift_is_noticed(values, flat):
    assert of(values, values).flat == flat
