import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from sightrank.features.vocabulary import Vocabulary
from sightrank.spec import Spec
from sightrank_training.ctr.data.layout import Layout
from sightrank_training.ctr.models.blocks import Blocks
from sightrank_training.ctr.posterior import Posterior

SPEC = Spec(data={"log": "log.csv", "label": "click", "ad_id": "ad"})
WIDTH = 3


def posterior_of(ads):
    torch.manual_seed(0)
    (vocabulary := Vocabulary(1, is_list=False)).extend([*map(str, range(ads))])
    counts = np.r_[0, 0, np.arange(1, ads + 1)].astype(np.float32)
    return Posterior(SPEC, Blocks(), Layout({"ad": vocabulary}, counts, counts), WIDTH)


@pytest.mark.parametrize("has_parent", [False, True])
def test_an_update_is_rmsprop_on_the_gradient_of_the_loss_and_the_divergence_from_the_prior(has_parent):
    posterior = posterior_of(4)
    if has_parent:
        posterior.inherit(posterior_of(6), torch.arange(2, 6), torch.arange(4, 8), drift=0.1)
    prior = posterior.prior if has_parent else torch.tensor([0.0] * WIDTH + [1.0] * WIDTH).expand(6, -1)
    state, squares, visits = (
        posterior.state.clone(),
        torch.zeros(6, 2 * WIDTH),
        {row: [0] for row in range(6)},
    )

    for step, rows in enumerate([[0, 2, 3], [0, 3], [0, 5, 3], [0, 2, 5]], start=1):
        weights, sample = posterior.sample(torch.tensor(rows))
        (weights - 1).square().sum().backward()
        for index, row in enumerate(rows):
            mean, log_spread = (values := state[row].clone().requires_grad_()).chunk(2)
            centre, precision = prior[row].chunk(2)
            z = mean + log_spread.exp() * sample.noise[index] / log_spread.detach().exp()
            loss = (z * posterior.log_scale[0].exp() - 1).square().sum() if row else 0
            fitted, believed = Normal(mean, log_spread.exp()), Normal(centre, precision.rsqrt())
            pull = posterior.pull[row] * (step - visits[row][-1])
            [gradient] = torch.autograd.grad(loss + pull * kl_divergence(fitted, believed).sum(), values)
            visits[row].append(step)
            squares[row] = 0.99 * squares[row] + 0.01 * gradient**2
            state[row] -= (
                0.05 * gradient / ((squares[row] / (1 - 0.99 ** (len(visits[row]) - 1))).sqrt() + 1e-8)
            )
        posterior.update(sample, step, rate=0.05)
        torch.testing.assert_close(posterior.state, state, atol=1e-4, rtol=0)


def test_updates_reach_the_exact_posterior_of_a_gaussian_mean():
    posterior, rows, observations, target = posterior_of(1), torch.tensor([0, 2]), 100, 0.4
    posterior.log_scale.data[:] = math.log(scale := 0.15)
    for step in range(1, 3_001):
        weights, sample = posterior.sample(rows)
        (observations / 2 * (weights[1] - target).square().sum()).backward()
        posterior.update(sample, step, rate=0.03 * (1 - step / 3_000))
    precision = 1 + observations * scale**2
    mean, log_spread = posterior.state[2].view(2, WIDTH).mean(1).tolist()
    assert mean == pytest.approx(observations * scale * target / precision, rel=0.05)
    assert math.exp(log_spread) == pytest.approx(precision**-0.5, rel=0.1)
