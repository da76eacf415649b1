import networkx as nx
import numpy as np
import pytest
from scipy import stats

from cmbrl.blanket.search import (
    Evidence,
    FalseDiscoveryRate,
    Threshold,
    fast_search,
    forward_backward_search,
    iamb,
    widen,
)

LATENTS, RULE = 11, Threshold(0.5)


def random_graph(seed):
    """An exact test for the label, which is node LATENTS, and its true blanket."""
    rng, graph = np.random.default_rng(seed), nx.DiGraph()
    order = rng.permutation(LATENTS + 1).tolist()
    graph.add_nodes_from(order)
    graph.add_edges_from(
        (a, b) for i, a in enumerate(order) for b in order[i + 1 :] if rng.random() < 0.25
    )

    def test(latent, given):
        return Evidence(float(not nx.is_d_separator(graph, LATENTS, latent, set(given))))

    return test, sorted(nx.moral_graph(graph)[LATENTS])


def algorithm_1(test, latents):
    return forward_backward_search(test, RULE, fast_search(test, latents), max_rounds=5)


@pytest.mark.parametrize("seed", range(30))
def test_with_an_oracle_both_searches_find_the_true_blanket(seed):
    test, blanket = random_graph(seed)
    found, grown = algorithm_1(test, LATENTS), iamb(test, RULE, LATENTS)
    assert found.selected == grown.selected == set(blanket)
    assert found.converged
    assert len(found.decisions) == (found.rounds + 1) * LATENTS == 2 * LATENTS
    assert len(blanket) < 2 or len(grown.decisions) > len(found.decisions)


def test_one_of_two_copies_is_kept():
    found = algorithm_1(lambda i, given: Evidence(float(i < 2 and 1 - i not in given)), 4)
    assert found.selected == {0}
    assert len(found.decisions) == (found.rounds + 1) * 4


def test_a_test_that_contradicts_itself_cannot_loop():
    def test(latent, given):
        return Evidence(float((1 - latent in given) == latent))

    found = algorithm_1(test, 2)
    assert not found.converged
    assert found.rounds <= 5


def test_the_fast_search_goes_through_the_given_map():
    mapped = []

    def map_(function, latents):
        mapped.extend(latents)
        return map(function, latents)

    assert fast_search(lambda i, given: Evidence(sum(given)), 3, map_) == [
        *map(Evidence, (3, 2, 1))
    ]
    assert mapped == [0, 1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_the_screen_is_benjamini_and_hochbergs(seed):
    p = np.random.default_rng(seed).random(30) ** 4
    found = FalseDiscoveryRate(0.05, len(p)).screen([Evidence(0, value) for value in p])
    assert found == (stats.false_discovery_control(p) <= 0.05).tolist()


def test_a_lenient_rule_widens_the_blanket_from_the_last_tests_alone():
    p_values = [0.0, 0.9, 0.02, 0.0, 0.05, 0.6]

    def test(latent, given):
        return Evidence(1 - p_values[latent], p_values[latent])

    strict = forward_backward_search(test, FalseDiscoveryRate(0.05, 6), fast_search(test, 6), 5)
    wider = widen(strict, FalseDiscoveryRate(0.75, 6))
    assert (strict.selected, wider.selected) == ({0, 2, 3}, {0, 2, 3, 4})
    assert {d.latent for d in wider.decisions if d.dependent and d.level == 0.75} == wider.selected
