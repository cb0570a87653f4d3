"""The host's guess at how many entries a device will have to sort."""

import numpy as np
import pytest

from coshard.schedule.sort_room import SPARE_ENTRIES, SortRoom


def rooms_for(counts, expected):
    room = SortRoom()
    found = []
    for count in counts:
        found.append(room.guess(expected))
        room.note(count, expected)
    return np.array(found)


@pytest.mark.parametrize("expected", [0, 3, 200_000, 10**7])
def test_steady_batches_get_the_room_that_they_need_whatever_the_plan_said(expected):
    assert rooms_for([200_000] * 5, expected)[1:] - SPARE_ENTRIES == pytest.approx(200_000, abs=1)


def test_noisy_batches_seldom_need_a_second_try_and_waste_little():
    counts = np.random.default_rng(0).normal(10**6, 10**4, 20_000).astype(int)
    rooms = rooms_for(counts, 10**6)
    assert not (counts > rooms)[30:].any()
    assert rooms.mean() < 1.1 * counts.mean()


def test_one_huge_batch_is_forgotten():
    assert rooms_for([10**8] + [5000] * 300, 5000)[-1] == 5000 + SPARE_ENTRIES
