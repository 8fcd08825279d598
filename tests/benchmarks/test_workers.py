"""The benchmarks' arithmetic. Nothing is timed here."""

import itertools

from benchmarks import workers


def test_turns_reverse_their_order_each_round():
    clock = itertools.count()
    turns = dict.fromkeys("abc", lambda: next(clock))
    assert workers.interleave(turns, 3) == {"a": [0, 5, 6], "b": [1, 4, 7], "c": [2, 3, 8]}


def test_ratios_are_taken_within_a_round():
    assert workers.ratio([2, 30, 4], [1, 10, 8]) == {"median": 2, "low": 0.5, "high": 3}
