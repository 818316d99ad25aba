"""Dropout's masks: their rate, their independence, and that every pass and provider agrees."""

import itertools

import numpy as np
import pytest
from paired_models import DY, PROVIDERS, VIEWS, make_case

from allocator import training

SHAPE = (8, 63, 127)
#: The tolerance for a fraction or a correlation is five standard errors.
CHANCE = 5 / np.sqrt(np.prod(SHAPE))


def dropping(body="y = Dropout(x, ratio, mode)", ratio=0.3, **inputs):
    """The mode is fed, so that `evaluate` shows what the next step will drop."""
    inputs = {"x": np.ones(SHAPE, np.float32), "mode": np.array(True), **inputs}
    return make_case(body, None, ratio=ratio, **inputs)


def trainer_for(case, providers=("cpu",), **options):
    options |= {"providers": providers, "debug": True, "plugins": False}
    return training.Trainer(case.model(), training.SGD(lr=0), **options)


def result_of(case, **options):
    return trainer_for(case, **options).evaluate(case.feeds)["y"]


def assert_independent(masks):
    for a, b in itertools.combinations(masks, 2):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < CHANCE


@pytest.mark.parametrize("ratio", [0.0, 0.1, 0.5, 0.9])
def test_it_drops_its_share_and_scales_the_rest(ratio):
    y = result_of(dropping(ratio=ratio))
    assert abs((y == 0).mean() - ratio) < CHANCE * np.sqrt(ratio * (1 - ratio)) + 1e-9
    np.testing.assert_allclose(y[y != 0], 1 / (1 - ratio), rtol=1e-6)


@pytest.mark.parametrize("name", ["cpu", "arrays"])
def test_a_ratio_of_one_drops_everything(name):
    assert not result_of(dropping(ratio=1.0), providers=PROVIDERS[name]).any()


def test_neighbours_are_independent():
    y = result_of(dropping())
    assert_independent([y, *(np.roll(y, shift) for shift in (1, 2, 16, 127, 1024))])


def test_nodes_are_independent_even_with_one_seed_attribute():
    def mask(chosen):
        nodes = " ".join(f"d{i} = Dropout<seed={i // 2}>(x, ratio, mode)" for i in range(4))
        return result_of(dropping(f"{nodes} y = Identity(d{chosen})"))

    assert_independent([mask(i) for i in range(4)])


def test_steps_and_seeds_are_independent_and_repeatable():
    def masks(seed):
        trainer = trainer_for(case, seed=seed)
        for _ in range(3):
            yield trainer.evaluate(case.feeds)["y"]
            trainer.step(case.feeds)

    case = dropping()
    assert_independent([mask for seed in (0, 1, 1 << 32) for mask in masks(seed)])
    np.testing.assert_array_equal([*masks(1)], [*masks(1)])


@pytest.mark.parametrize("name", ["cpu", "arrays"])
@pytest.mark.parametrize("view", [None, "transposed"])
def test_the_backward_pass_has_the_mask_of_the_forward_pass(name, view):
    case = dropping().through(view)
    trainer = trainer_for(case, PROVIDERS[name])
    y, dx = trainer.evaluate(case.feeds)["y"], trainer.gradients(case.feeds)["x"]
    np.testing.assert_array_equal(dx.ravel(), (y.T if view else y).ravel() * DY[: y.size])


@pytest.mark.parametrize("view", [None, *VIEWS])
def test_the_mask_depends_on_neither_provider_nor_layout(view):
    expected = result_of(dropping())
    for providers in PROVIDERS.values():
        np.testing.assert_array_equal(
            result_of(dropping().through(view), providers=providers), expected
        )


def test_the_mask_output_marks_what_was_kept():
    body = "z, kept = Dropout(x, ratio, mode) y = Cast<to=1>(kept)"
    np.testing.assert_array_equal(result_of(dropping(body)), result_of(dropping()) != 0)


@pytest.mark.parametrize(
    ("body", "opset"), [("y = Dropout<ratio=0.3>(x)", 11), ("y = Dropout(x, ratio, mode)", 20)]
)
def test_it_acts_in_training_and_not_in_evaluation(body, opset):
    case = dropping(body, opset=opset, mode=True)
    trainer = trainer_for(case)
    assert abs((trainer.gradients(case.feeds)["x"] == 0).mean() - 0.3) < CHANCE
    assert (trainer.evaluate(case.feeds)["y"] == 1).all()
