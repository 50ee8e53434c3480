import itertools
import math

import numpy as np
import pytest
from scipy import stats

from harness.comparison.statistics import (
    LOOKS,
    beyond_noise,
    holm,
    judge,
    more_often,
    paired,
    unpaired,
)
from tests.support.made_up_runs import noisy
from tests.support.simulated_launches import verdicts


def judged(old, new, test=paired, threshold=0.05):
    return judge([test(old, new)], [threshold])[0]


def test_few_pairs_give_the_paired_t_test():
    old, new = noisy(1, 6, seed=1), noisy(1.02, 6, seed=2)
    reference = stats.ttest_rel(np.log(new), np.log(old))
    result = judged(old, new)
    assert result.p == pytest.approx(reference.pvalue)
    assert result.interval == pytest.approx(np.exp(reference.confidence_interval()))


def test_separate_runs_give_yuens_test():
    old, new = noisy(1, 17, seed=1), noisy(1.02, 9, seed=2, noise=0.03)
    reference = stats.ttest_ind(np.log(new), np.log(old), equal_var=False, trim=0.125)
    assert judged(old, new, unpaired).p == pytest.approx(reference.pvalue)


def test_holm_steps_down_and_never_decreases():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


@pytest.mark.parametrize(
    ("centre", "noise", "verdict"),
    [
        (1.2, 0.01, "slower"),
        (0.8, 0.01, "faster"),
        (1.0, 0.01, "same"),
        (1.03, 0.002, "same"),  # significant, but too small to matter
        (1.0, 0.3, "inconclusive"),  # not significant, which is not the same
    ],
)
def test_verdicts(centre, noise, verdict):
    assert (
        judged(noisy(1, seed=1, noise=noise), noisy(centre, seed=2, noise=noise)).verdict == verdict
    )


@pytest.mark.parametrize("launches", [1, 2])
def test_too_few_launches_give_a_ratio_and_no_verdict(launches):
    result = judged([1.0] * launches, [2.0] * launches)
    assert (result.verdict, result.interval) == ("inconclusive", None)
    assert result.ratio == pytest.approx(2)
    assert result.more_repeats == 3 - launches


def test_drift_that_both_stacks_feel_cancels():
    drift = [1.2**step for step in range(10)]
    new = [factor * value for factor, value in zip(drift, noisy(1.1), strict=True)]
    assert judged(drift, new).verdict == "slower"


def test_one_disturbed_launch_neither_hides_a_regression_nor_passes_as_same():
    assert judged([5.0, *noisy(1, 9)], noisy(1.25, seed=1)).verdict == "slower"
    assert judged(noisy(1), [5.0, *noisy(1, 9, seed=1)]).verdict == "inconclusive"


def test_many_comparisons_raise_the_bar():
    estimate = paired([1.0] * 4, [1.06, 1.14, 1.08, 1.12])
    quiet = paired([1.0] * 4, [1.0] * 4)
    assert judge([estimate], [0.05])[0].verdict == "slower"
    assert judge([estimate, *[quiet] * 99], [0.05] * 100)[0].verdict == "inconclusive"


@pytest.mark.parametrize(("centre", "settled"), [(1.0, "same"), (1.1, "slower")])
def test_the_suggested_repeats_settle_it(centre, settled):
    def launches(count):
        scores = stats.norm.ppf((np.arange(count) + 0.5) / count)
        return [1.0] * count, list(centre * np.exp(0.1 * scores / scores.std(ddof=1)))

    more = judged(*launches(4)).more_repeats
    assert judged(*launches(4 + more // 2)).verdict == "inconclusive"
    assert judged(*launches(math.ceil((4 + more) * 1.2))).verdict == settled


def test_a_ratio_just_under_the_threshold_is_never_settled():
    assert judged([1.0] * 4, [1.049 * x for x in (0.9, 1 / 0.9, 0.9, 1 / 0.9)]).more_repeats is None


@pytest.mark.slow
@pytest.mark.parametrize("launches", [5, 20])
def test_identical_stacks_raise_an_alarm_in_at_most_one_run_of_twenty(launches):
    generator = np.random.default_rng(launches)
    assert sum("slower" in verdicts(generator, launches=launches) for _ in range(200)) <= 10


@pytest.mark.slow
def test_a_ten_percent_slowdown_among_a_hundred_cases_is_found_nine_times_in_ten():
    generator = np.random.default_rng(0)
    runs = [verdicts(generator, launches=20, slowdown=0.1)[0] for _ in range(200)]
    assert runs.count("slower") >= 180


@pytest.mark.parametrize(("old", "new"), [(12, 12), (5, 20), (9, 4)])
def test_failing_more_often_is_fishers_test_between_its_two_plain_rules(old, new):
    for old_bad, new_bad in itertools.product(range(old + 1), range(new + 1)):
        table = [[new_bad, new - new_bad], [old_bad, old - old_bad]]
        expected = (
            (old_bad == 0 and new_bad > 0)
            or (new_bad == new and old_bad <= old / 2)
            or stats.hypergeom.sf(new_bad - 1, old + new, old_bad + new_bad, new) < 0.05
        )
        assert more_often((old_bad, old), (new_bad, new)) == expected, table


@pytest.mark.parametrize(
    ("factors", "least", "sizes"),
    [
        ([1.6] * 9, 1.05, 9),
        ([1.5] * 9, 1.05, 0),
        ([1.6] * 9, 2, 0),
        ([3.1] * 3, 1.05, 3),
        ([3.0] * 3, 1.05, 0),
        ([9, 1, 6, 6, 6], 1.05, 3),
        ([9, 1, 6, 6, 6], 7, 0),
        ([9, 1, 5, 6, 6], 1.05, 0),
    ],
)
def test_a_sweep_is_beyond_noise_as_a_whole_or_at_its_largest_sizes(factors, least, sizes):
    assert beyond_noise(factors, least) == sizes


@pytest.mark.parametrize(("centre", "noise"), [(1.2, 0.01), (1.0, 0.01), (1.05, 0.1)])
def test_every_verdict_from_three_launches_on_has_its_figures(centre, noise):
    old, new = noisy(1, 3, seed=1, noise=noise), noisy(centre, 3, seed=2, noise=noise)
    reference = stats.ttest_rel(np.log(new), np.log(old))
    result = judged(old, new)
    assert result.ratio == pytest.approx(stats.gmean(new) / stats.gmean(old))
    assert result.p == pytest.approx(reference.pvalue)
    assert result.interval == pytest.approx(np.exp(reference.confidence_interval()))


def test_peeking_shares_the_error_rate_among_the_looks():
    old, new = noisy(1, 6, seed=1), noisy(1.03, 6, seed=2)
    reference = stats.ttest_rel(np.log(new), np.log(old))
    (result,) = judge([paired(old, new)], [0.05], peeked=True)
    assert result.p == pytest.approx(len(LOOKS) * reference.pvalue)
    wider = reference.confidence_interval(1 - 0.05 / len(LOOKS))
    assert result.interval == pytest.approx(np.exp(wider))


def test_separate_runs_are_the_same_in_any_unit():
    assert judged(noisy(500, 9, seed=1), noisy(500, 9, seed=2), unpaired).verdict == "same"


def test_values_that_agree_exactly_are_not_infinitely_precise():
    assert paired([1.0] * 4, [2.0] * 4).error == pytest.approx(0.001 / 2)


def test_two_launches_have_one_degree_of_freedom():
    assert paired([1.0, 1.0], [1.0, 1.2]).freedom == 1


def test_failing_always_after_failing_half_the_time_is_more_often():
    assert more_often((1, 2), (2, 2))


def test_a_corrected_p_is_still_a_probability():
    assert holm([0.6, 0.7]) == [1, 1]
