"""Random graphs, which expose errors in in-place results, recomputation and early updates."""

import numpy as np
import pytest
from paired_models import PROVIDERS, assert_close
from random_graphs import RandomGraph

from allocator import training

QUICK, LONG = range(10), range(10, 600)
SEEDS = [*QUICK, *(pytest.param(seed, marks=pytest.mark.full) for seed in LONG)]
SETTINGS = [{}, {}, {"clip_norm": 0.5}, {"accumulate": 2}, {}]


def trainer_for(graph, seed, optimizer, **options):
    providers = list(PROVIDERS.values())[seed % len(PROVIDERS)]
    options |= {"providers": providers, "seed": seed, "debug": True, "plugins": False}
    return training.Trainer(graph.model(), optimizer, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_planned_memory_gives_the_bits_of_unshared_memory(seed):
    graph, settings = RandomGraph(seed), SETTINGS[seed % len(SETTINGS)]
    optimizer = training.AdamW(lr=0.01) if seed % 2 else training.SGD(lr=1e-3, momentum=0.9)
    planned, unshared = (
        trainer_for(graph, seed, optimizer, share_memory=share, **settings)
        for share in (True, False)
    )
    for _ in range(4):
        np.testing.assert_equal(planned.step(graph.case.feeds), unshared.step(graph.case.feeds))
    np.testing.assert_equal(planned.parameters, unshared.parameters)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_moves_the_weights_by_pytorchs_gradients(seed):
    """The step is a large one, so that it shows if a weight is read after its update."""
    graph = RandomGraph(seed)
    case, trainer = graph.case, trainer_for(graph, seed, training.SGD(lr=1))
    if graph.masks:
        outputs = trainer.evaluate(case.feeds)
        graph.masks.update({name: outputs[name] for name in graph.masks})
    trainer.step(case.feeds)
    after, (_, expected) = trainer.parameters, case.expected()
    moves = np.concatenate([(case.parameters[name] - after[name]).ravel() for name in expected])
    assert_close(moves, np.concatenate([x.ravel() for x in expected.values()]), case.body, 5e-4)
