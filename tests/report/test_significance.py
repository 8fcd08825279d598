import math

import numpy as np
import pytest

from vit_jax.report.significance import difference


def test_one_seed_each_is_mcnemars_exact_test():
    first, second = np.zeros((2, 1, 100), bool)
    first[0, :60], second[0, 9:62] = True, True  # 9 wins and 2 losses
    found = difference(first, second)
    assert found.p == pytest.approx(2 * sum(math.comb(11, k) for k in range(3)) / 2**11)
    assert (found.points, found.counts_seeds) == (pytest.approx(7), False)
    assert difference(first, first).p == 1


@pytest.mark.parametrize("seeds", [(3, 3), (3, 1)])
def test_lucky_seeds_raise_few_false_alarms_and_real_gaps_are_found(seeds):
    random = np.random.default_rng(0)

    def alarms(gap):
        def answers(count, skill):
            return (
                ease + random.normal(skill, 0.1, (count, 1)) + random.normal(0, 0.5, (count, 4000))
                > 0
            )

        ease = random.normal(0.8, 1, 4000)
        return difference(answers(seeds[0], gap), answers(seeds[1], 0)).p < 0.05

    assert np.mean([alarms(0) for _ in range(200)]) < 0.08
    assert np.mean([alarms(1.2) for _ in range(30)]) > 0.8
