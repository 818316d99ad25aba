"""Updates against PyTorch's, step by step."""

import numpy as np
import pytest
import torch
from small_graphs import TorchClassifier, assert_close, batch, classifier, weights_of

from allocator import training


def trainer_with(optimizer, **options):
    return training.Trainer(classifier(), optimizer, "cross_entropy", debug=True, **options)


def compare(name, settings, between=None, steps=12, **options):
    reference, trainer = (
        TorchClassifier(),
        trainer_with(getattr(training, name)(**settings), **options),
    )
    frozen, accumulate = options.get("frozen", ()), options.get("accumulate", 1)
    trained = [p for key, p in reference.named_parameters() if key not in frozen]
    optimizer = getattr(torch.optim, name)(trained, **settings)
    for step in range(steps):
        feeds = batch(4 + step % 3, step)
        (loss := reference.loss(feeds)).div(accumulate).backward()
        if (step + 1) % accumulate == 0:
            torch.nn.utils.clip_grad_norm_(trained, options.get("clip_norm", np.inf))
            optimizer.step()
            optimizer.zero_grad()
        assert trainer.step(feeds) == pytest.approx(loss.item(), 1e-5)
        assert_close(trainer.parameters, reference.arrays())
        if between:
            between(trainer.optimizer, optimizer.param_groups[0])
    assert trainer.steps == steps
    return trainer


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.05}),
        ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
    ],
    ids=str,
)
def test_an_optimizer_equals_pytorchs(name, settings):
    compare(name, settings)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_learning_rate_can_change_between_steps(name):
    def decay(ours, theirs):
        ours.lr = theirs["lr"] = 0.7 * ours.lr

    compare(name, {"lr": 0.05}, decay)


@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 0.2},
        {"clip_norm": 100},
        {"accumulate": 3},
        {"accumulate": 2, "clip_norm": 0.2, "frozen": ["b1"]},
    ],
    ids=str,
)
def test_clipping_and_accumulation_equal_pytorchs(options):
    compare("SGD", {"lr": 0.2, "momentum": 0.5}, **options)
    compare("AdamW", {"lr": 0.01}, **options)


def test_frozen_parameters_keep_their_bits_and_cost_no_state():
    trainer, start = compare("AdamW", {"lr": 0.01}, frozen=["w1", "b1"]), weights_of(classifier())
    np.testing.assert_equal(trainer.parameters["w1"], start["w1"])
    assert list(trainer.gradients(batch())) == ["w2", "b2"]
    assert trainer.explain(batch()).state_bytes == 2 * (start["w2"].nbytes + start["b2"].nbytes)


def test_parameters_are_chosen_by_pattern():
    assert list(trainer_with(None, frozen="w*").gradients(batch())) == ["b1", "b2"]
    assert list(trainer_with(None, trainable=["*2"], frozen=["b2"]).gradients(batch())) == ["w2"]
    with pytest.raises(ValueError, match=r"'w3' matches no parameter; they are 'w1', 'b1'"):
        trainer_with(None, frozen=["w3"])
    with pytest.raises(ValueError, match="no float32 parameter that is not frozen"):
        trainer_with(None, frozen=["*"]).step(batch())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: training.SGD(lr=-1), "lr must be at least 0"),
        (lambda: training.SGD(lr=float("nan")), "lr must be"),
        (lambda: training.SGD(nesterov=True), "nesterov needs momentum"),
        (lambda: training.AdamW(lr="1e-3"), "lr is a number"),
        (lambda: training.AdamW(betas=(0.9, 1)), "betas must be at least 0 and below 1"),
        (lambda: trainer_with("adamw"), "training.SGD or AdamW"),
        (lambda: trainer_with(None, clip_norm=0), "clip_norm must be"),
        (lambda: trainer_with(None, accumulate=0), "accumulate must be at least 1"),
        (lambda: trainer_with(None, max_plans=0), "max_plans is a positive integer"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_setting_that_went_bad_or_is_misspelt_changes_nothing():
    trainer = trainer_with(training.AdamW())
    with pytest.raises(AttributeError, match="learning_rate"):
        trainer.optimizer.learning_rate = 0.1
    trainer.optimizer.lr = float("inf")
    with pytest.raises(ValueError, match="lr must be"):
        trainer.step(batch())
    np.testing.assert_equal(trainer.parameters, weights_of(classifier()))
