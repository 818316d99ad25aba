"""Where results in place, recomputation and early updates would go wrong."""

import numpy as np
import pytest
from paired_models import PROVIDERS, assert_close
from random_graphs import RandomGraph

from allocator import training

QUICK, LONG = range(20), range(20, 600)
SEEDS = [*QUICK, *(pytest.param(seed, marks=pytest.mark.full) for seed in LONG)]
SETTINGS = [{}, {}, {"clip_norm": 0.5}, {"accumulate": 2}, {}]


def trainer_for(graph, seed, **options):
    optimizer = training.AdamW(lr=0.01) if seed % 2 else training.SGD(lr=1e-3, momentum=0.9)
    providers = list(PROVIDERS.values())[seed % len(PROVIDERS)]
    options |= {"providers": providers, "seed": seed, "debug": True, "plugins": False}
    return training.Trainer(graph.model(), optimizer, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_planned_memory_gives_the_bits_of_unshared_memory(seed):
    graph, settings = RandomGraph(seed), SETTINGS[seed % len(SETTINGS)]
    planned, unshared = (
        trainer_for(graph, seed, share_memory=s, **settings) for s in (True, False)
    )
    for _ in range(4):
        np.testing.assert_equal(planned.step(graph.case.feeds), unshared.step(graph.case.feeds))
    np.testing.assert_equal(planned.parameters, unshared.parameters)


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_are_pytorchs(seed):
    graph = RandomGraph(seed)
    trainer = trainer_for(graph, seed)
    if graph.masks:
        outputs = trainer.evaluate(graph.case.feeds)
        graph.masks.update({name: outputs[name] for name in graph.masks})
    found, (_, expected) = trainer.gradients(graph.case.feeds), graph.case.expected()
    ours, theirs = ([each[name].ravel() for name in expected] for each in (found, expected))
    assert_close(np.concatenate(ours), np.concatenate(theirs), graph.case.body, tolerance=5e-4)
