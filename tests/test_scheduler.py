"""The scheduler and the pool, with no weights."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import Simulation

from paceline.engine.scheduler import MAX_CHUNK, Scheduler
from paceline.kv.groups import LayerGroups, first_needed, peak_blocks, resume_point
from paceline.kv.keys import BLOCK_TOKENS, chain_root


@pytest.mark.parametrize(("stages", "goes_ahead"), [(1, False), (1, True), (2, False), (4, False)])
@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_reads_only_its_own_prefix_and_leaks_nothing(seed, stages, goes_ahead):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (40,), (None, 1, 100)])
    blocks = peak_blocks(windows, 900, MAX_CHUNK) + rng.choice([0, 5, 200])
    simulation, cancelled = (
        Simulation(blocks, windows, rng.choice([1, 4, 64]), stages, goes_ahead),
        set(),
    )
    stems = [rng.choices(range(7), k=800) for _ in range(2)]
    for number in range(30):
        prompt = rng.choice(stems)[: rng.randrange(800)] + rng.choices(
            range(7), k=rng.randint(1, 50)
        )
        simulation.add(
            number, prompt, rng.randint(1, 50), rng.choice([b"a", b"b"]), rng.choice("xy")
        )
        for _ in range(rng.randrange(4)):
            simulation.step(rng.choice([1, 33, MAX_CHUNK]))
        if rng.random() < 0.2:
            cancelled.add(victim := rng.randint(0, number))
            simulation.scheduler.remove(victim)
    simulation.drain()
    assert {sequence.id for sequence in simulation.finished} | cancelled == set(range(30))


def test_streams_and_one_long_prompt_both_fill_a_pipeline():
    simulation = Simulation(1000, stages=3)
    simulation.add(0, [1] * 2000, 1)
    simulation.step(100)
    assert [sum(plan.values()) for plan in simulation.scheduler.in_flight] == [100, 100]
    simulation.drain()
    for number in range(12):
        simulation.add(number, [number] * 5, 20)
    simulation.step()
    assert [len(simulation.step()) for _ in range(30)] == [4] * 30


def test_a_large_step_scores_no_more_prompt_tokens_than_a_small_one():
    simulation = Simulation(1000)
    simulation.scheduler = Scheduler(simulation.scheduler.pool, [None], 8, 1, 2048, 2048)
    for number, scores in enumerate([0, 0, None]):
        simulation.add(number, [number] * 500, 1, prompt_logprobs=scores)
    assert list(simulation.step(2048).values()) == [500, MAX_CHUNK - 500, 500]


def test_a_suspect_has_a_pipeline_to_itself():
    simulation = Simulation(1000, stages=3)
    for number in range(6):
        simulation.add(number, [number] * 500, 5)
    simulation.scheduler.waiting[3].alone = True
    suspect = simulation.scheduler.waiting[3]
    while suspect.alone:
        if suspect in (plan := simulation.step()):
            assert list(plan) == [suspect]
            assert not simulation.scheduler.in_flight
        assert not any(suspect in it for it in simulation.scheduler.in_flight)
    simulation.drain()
    assert len(simulation.finished) == 6


def test_a_long_prompt_stops_neither_streams_nor_short_prompts():
    simulation = Simulation(1000)
    simulation.add(0, [1], 500)
    simulation.step()
    simulation.add(1, [1] * 4000, 1)
    for number in range(2, 12):
        simulation.add(number, [number] * 40, 2)
    while 1 not in [sequence.id for sequence in simulation.finished]:
        plan = {sequence.id: count for sequence, count in simulation.step(128).items()}
        assert plan[0] == 1
        assert plan[1] > 0
        assert sum(plan.values()) - plan[0] <= 128 + sum(count == 1 for count in plan.values())
    assert [sequence.id for sequence in simulation.finished] == [*range(2, 12), 1]


def test_small_prompts_pass_one_that_does_not_fit_but_not_for_ever():
    simulation = Simulation(40)
    simulation.add(0, [1] * 300, 20)
    simulation.step()
    simulation.add(1, [2] * 1270, 1)
    for number in range(2, 200):
        simulation.add(number, [number] * 20, 5)
        simulation.step()
    order = [sequence.id for sequence in simulation.finished]
    assert 10 < order.index(1) < 50


def test_a_burst_on_one_prefix_computes_it_once():
    simulation = Simulation(1000)
    for number in range(8):
        simulation.add(number, [1] * 640 + [number] * 10, 1)
    simulation.drain()
    assert simulation.computed == 640 + 8 * 10
    assert Counter(sequence.cached_tokens for sequence in simulation.finished) == {0: 1, 640: 7}


def test_tenants_take_turns():
    simulation = Simulation(1000, max_running=4)
    for number in range(44):
        simulation.add(number, [number], 3, tenant="hog" if number < 40 else "other")
    simulation.drain()
    assert Counter(sequence.tenant for sequence in simulation.finished[:8]) == {
        "hog": 4,
        "other": 4,
    }


def test_a_window_holds_only_the_blocks_that_it_needs():
    simulation = Simulation(1000, (64,))
    simulation.add(0, [1] * 2000, 100)
    while simulation.step():
        assert simulation.scheduler.pool.in_use <= 3


def test_a_prefix_is_evicted_from_its_end():
    simulation = Simulation(8)
    for number, prompt in enumerate([[1] * 161, [2] * 150, [1] * 161]):
        simulation.add(number, prompt, 1)
        simulation.drain()
    assert simulation.finished[-1].cached_tokens == 3 * BLOCK_TOKENS


@given(st.lists(st.sampled_from([None, 1, 32, 33, 70]), min_size=1, max_size=3), st.randoms())
def test_the_resume_point_is_the_furthest_that_works(windows, rng):
    present = [[rng.random() < 0.8 for _ in range(12)] for _ in windows]
    workable = [
        point
        for point in range(13)
        if all(
            all(blocks[first_needed(window, point * BLOCK_TOKENS) : point])
            for window, blocks in zip(windows, present, strict=True)
        )
    ]
    assert resume_point(windows, 12, lambda group, index: present[group][index]) == max(workable)


@given(st.lists(st.sampled_from([None, 8, 16]), min_size=1, max_size=40))
def test_every_layer_has_its_own_place_in_a_group_of_its_window(windows):
    groups = LayerGroups(windows)
    places = groups.places_of(range(len(windows)))
    assert len(set(places)) == len(windows)
    assert [groups.windows[group] for group, _ in places] == windows
    assert all(slot < groups.layers_per_block for _, slot in places)


def test_roots_do_not_run_together():
    scopes = [("ab", "c"), ("a", "bc"), ("abc", None), ("abc", ""), ("", "abc")]
    assert len({chain_root(b"model", *scope, None) for scope in scopes}) == len(scopes)
