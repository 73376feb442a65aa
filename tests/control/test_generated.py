"""One seed of every family of generated services. The benchmark `simulated` runs many more."""

import pytest

from benchmarks.simulator import healthy, memory, overload

SEED = 2


def each_of(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: family.__name__)


@each_of(overload.OVERLOADED)
def test_an_overloaded_service_keeps_its_goodput(family):
    assert overload.goodput(family, SEED) >= 0.8


@each_of([overload.shared_pool, overload.sql_tutorial, overload.model_server])
def test_without_the_guard_it_does_not(family):
    assert overload.goodput(family, SEED, is_guarded=False) < 0.3


@each_of(healthy.HEALTHY)
def test_a_healthy_service_keeps_its_answers(family):
    assert healthy.answers_kept(family, SEED) >= 0.99


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
@each_of(memory.HARMLESS)
def test_a_service_that_fits_is_not_held_for_a_second(family, seed):
    assert memory.longest_hold(family, seed) <= 1


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
@each_of(memory.HUNGRY)
def test_a_hungry_service_stays_near_its_ceiling(family, seed):
    assert memory.peak(family, seed) <= 1.15
    assert memory.peak(family, seed, is_guarded=False) > 2
