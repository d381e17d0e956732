"""Shapley values: each player's average gain, over the orders in which the players could join."""

from functools import lru_cache
from math import comb
from typing import NamedTuple

import numpy as np

from sightrank.arrays import Array

_MAX_COALITIONS = 512


class Design(NamedTuple):
    """`coalitions` [C, P] says which players are in each one. The first has none of them, and the last all.

    `weights` [P, C] turns the coalitions' values into the players' gains, which add up to the last value less
    the first.
    """

    coalitions: Array
    weights: Array


@lru_cache(64)
def design_for(players: int) -> Design:
    """Exact if the coalitions are few enough. The same number of players always gets the same design."""
    return _exact(players) if 2**players <= _MAX_COALITIONS else _sampled(players)


def _exact(players: int) -> Design:
    coalitions = (np.arange(2**players)[:, None] >> np.arange(players) & 1).astype(bool)
    # The share of all orders in which a player joins just after a given set of others, by the set's size.
    shares = np.array([1 / (players * comb(players - 1, size)) for size in range(players)] + [0.0])
    sizes = coalitions.sum(1)
    return Design(coalitions, np.where(coalitions.T, shares[sizes - 1], -shares[sizes]))


def _sampled(players: int) -> Design:
    """Takes random orders and their reverses, which is exact if players interact only two at a time."""
    random = np.random.default_rng(0)
    turns = np.array([random.permutation(players) for _ in range(max(_MAX_COALITIONS // players // 2, 1))])
    turns = np.concatenate([turns, players - 1 - turns])  # [orders, P]: when each player joins
    steps = turns[:, None, :] < np.arange(players + 1)[:, None]  # [orders, P + 1, P]
    coalitions, places = np.unique(steps.reshape(-1, players), axis=0, return_inverse=True)
    weights, each = np.zeros((players, len(coalitions))), np.arange(players)
    for its_places, its_turns in zip(places.reshape(len(turns), -1), turns, strict=True):
        weights[each, its_places[its_turns + 1]] += 1 / len(turns)
        weights[each, its_places[its_turns]] -= 1 / len(turns)
    return Design(coalitions, weights)
