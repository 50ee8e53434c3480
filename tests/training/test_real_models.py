"""What real models have and the built-in one lacks. Correct training passes, and faults show."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness import WrongResult
from harness.training import PRESETS, QUIRK_MIXES, AwkwardTraining, Trainer, Training, job
from harness.training.precision import PRECISIONS
from harness.training.tolerances import Rounding


def labels(events):
    return [event["text"] for event in events("label")]


def vectors(preset, generator):
    return torch.randn(8, 6, generator=generator), torch.randint(3, (8,), generator=generator)


def images(preset, generator):
    return torch.randn(8, 2, 5, 5, generator=generator), torch.randint(3, (8,), generator=generator)


def conv_and_batch_norm(preset):
    """The norm takes the convolution's bias away again, so its true gradient is zero."""
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(*layers)


class Classifier(nn.Module):
    def __init__(self, preset=None, between=torch.tanh, wrap=lambda logits: logits):
        super().__init__()
        self.first, self.last = nn.Linear(6, 16), nn.Linear(16, 3)
        self.between, self.wrap = between, wrap

    def forward(self, x, scale=None):
        return self.wrap(self.last(self.between(self.first(x if scale is None else x * scale))))


def scaling(factor, only=""):
    class Scaling(Trainer):
        def backward(self, loss, index, count):
            super().backward(loss, index, count)
            for name, parameter in self.model.named_parameters():
                if name.startswith(only) and parameter.grad is not None:
                    parameter.grad *= factor

    return Scaling


def train(training, kind=Trainer):
    model = training.model().to(training.dtype)
    training.check(kind(model, training.optimizer(model)), steps=2)
    training.record_errors()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gradient_that_is_truly_zero_is_no_false_alarm(rank, events, precision):
    train(Training(rank, precision=precision, build=conv_and_batch_norm, batch=images))
    assert "1 of the gradients were no larger than their rounding" in labels(events)


def test_the_other_gradients_of_such_a_model_are_still_checked(rank):
    training = Training(rank, build=conv_and_batch_norm, batch=images)
    with pytest.raises(WrongResult, match=r"gradient of 0\.weight on rank 0 has error"):
        train(training, scaling(1.001, only="0.weight"))


def test_a_model_with_no_float64_kernel_is_checked_in_its_own_type(rank, events):
    def picky(x):
        if x.dtype == torch.float64:
            raise RuntimeError("not implemented for 'Double'")
        return x.tanh()

    options = {"build": lambda preset: Classifier(between=picky), "batch": vectors}
    train(Training(rank, **options))
    assert any(label.startswith("reference not in float64") for label in labels(events))
    with pytest.raises(WrongResult, match=r"1\.001 times the reference's"):
        train(Training(rank, **options), scaling(1.001))


@pytest.mark.parametrize("wrap", [lambda x: (x, None), lambda x: {"logits": x}, lambda x: [x, x]])
@pytest.mark.parametrize("pack", [lambda x: {"x": x, "scale": x.abs()}, lambda x: (x, x.abs())])
def test_inputs_and_outputs_may_be_dictionaries_or_tuples(rank, events, wrap, pack):
    def batch(preset, generator):
        inputs, targets = vectors(preset, generator)
        return pack(inputs), targets

    train(Training(rank, build=lambda preset: Classifier(wrap=wrap), batch=batch))
    errors = {event["name"]: event["value"] for event in events("metric")}
    assert 0 < errors["gradient_error"] < 1e-5


def test_dropout_is_off_while_steps_are_checked_and_on_afterwards(rank, events):
    training = Training(rank, build=lambda _: Classifier(between=nn.Dropout(0.5)), batch=vectors)
    model = training.model()
    training.run(model)
    assert "dropout off in the checked steps" in labels(events)
    assert model.between.training


def test_noise_that_cant_be_switched_off_is_named_as_the_cause(rank):
    def build(preset):
        return Classifier(between=lambda x: F.dropout(x, 0.5, training=True))

    with pytest.raises(ValueError, match="draws random numbers even outside training mode"):
        train(Training(rank, build=build, batch=vectors))


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
def test_calibration_leaves_an_attention_mask_as_it_is(mask):
    scores = torch.ones(64, 2, requires_grad=True)
    with Rounding(PRECISIONS["bf16"], seed=0):
        masked = scores + torch.tensor([0, mask])
    assert (masked[:, 1] == mask).all()
    assert 0 < (masked[:, 0] - 1).abs().max() <= 2**-8


def test_a_loss_that_the_model_adds_up_in_bf16_is_no_false_alarm(rank):
    def coarse(output, targets):
        return F.cross_entropy(output, targets, reduction="none").cumsum(0)[-1] / 7

    for rank.seed in range(4):
        train(Training(rank, precision="bf16", build=Classifier, batch=vectors, loss=coarse))


@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_a_common_factor_shows_where_each_gradient_is_within_rounding(rank, factor):
    with pytest.raises(WrongResult, match="common factor of the gradients on rank 0 has error"):
        train(Training(rank, precision="bf16"), scaling(factor))


@pytest.mark.parametrize(
    ("tolerances", "factor", "complaint"),
    [
        ({"gradient of last.*": 0.02}, 1.01, None),
        ({"gradient of last.*": 0.02}, 1.03, "over the tolerance of 0.02"),
        ({"gradient of first.*": 0.02}, 1.01, "gradient of last.weight"),
        ({"gradient of *": 0}, 1, "over the tolerance of 0 "),
    ],
)
def test_a_users_tolerance_replaces_the_calibrated_one(rank, tolerances, factor, complaint):
    training = Training(rank, build=Classifier, batch=vectors, tolerances=tolerances)
    if complaint is None:
        train(training, scaling(factor, only="last"))
        return
    with pytest.raises(WrongResult, match=complaint):
        train(training, scaling(factor, only="last"))


@pytest.mark.parametrize(
    ("tolerances", "complaint"),
    [({"gradeint of *": 1}, "matches nothing"), ({"loss": -1}, "give 0 or more")],
)
def test_a_tolerance_that_could_do_nothing_is_refused(rank, tolerances, complaint):
    with pytest.raises(ValueError, match=complaint):
        Training(rank, tolerances=tolerances)


@pytest.mark.parametrize("quirks", QUIRK_MIXES)
def test_awkward_models_pass_in_plain_torch(rank, events, quirks):
    training = AwkwardTraining(rank, quirks, microbatches=2)
    training.check(training.trainer(training.model(), max_norm=0.25))
    training.record_errors()
    errors = {event["name"]: event["value"] for event in events("metric")}
    assert 0 < errors["gradient_error"] < 1e-4


def test_a_frozen_parameter_that_gets_a_gradient_is_named(rank):
    training = AwkwardTraining(rank, "frozen")
    model = training.model().requires_grad_(True)
    with pytest.raises(WrongResult, match=r"gradient of embedding\.weight, which is frozen,"):
        training.check(training.trainer(model))


def test_a_stale_gradient_of_an_unused_parameter_is_named(rank):
    class Forgetful(Trainer):
        def step(self):
            kept = self.model.detour.gain.grad
            super().step()
            self.model.detour.gain.grad = kept

    training = AwkwardTraining(rank, "unused")
    model = training.model()
    with pytest.raises(WrongResult, match=r"step 2: gradient of detour\.gain, which is unused,"):
        training.check(Forgetful(model, training.optimizer(model)), steps=2)


def test_a_bench_model_that_fits_meets_a_reference_in_its_first_step(rank, events, monkeypatch):
    monkeypatch.setattr(job, "fitting_preset", lambda *_: replace(PRESETS["tiny"], gibibytes=1))
    monkeypatch.setattr(job, "obstacle_to_gpu_reference", lambda *_: None)
    train(Training(rank))
    assert labels(events) == ["reference on the GPU, in float32, for the first step"]
    with pytest.raises(WrongResult, match=r"step 1: .* 1\.01 times the reference's"):
        train(Training(rank), scaling(1.01))
