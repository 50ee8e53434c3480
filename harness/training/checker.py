"""Checks each step of a parallel run against the same step in one process."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.rank.context import Rank
from harness.rank.outcome import WrongResult
from harness.training.agreement import AgreementChecker, StepData
from harness.training.compare import Comparison, relative_error
from harness.training.dropout import random_modules
from harness.training.precision import TWIN, Precision, parameter_tolerance
from harness.training.reference import (
    Evaluation,
    MakeOptimizer,
    ReferenceModel,
    ReferenceOptimizer,
    Schedule,
    Tensors,
    copy_on_cpu,
)
from harness.training.tolerances import (
    DRAWS,
    FACTOR,
    LOSS,
    NORM,
    Calibration,
    Overrides,
    Rounding,
    fit,
    largest,
)
from harness.training.trainer import (
    Batch,
    Loss,
    NamedTensors,
    clipping_factor,
    move_batch,
    named_parameters,
)


class _Pair(NamedTuple):
    """A result of the run and what it should be. `tolerance` gives the latest calibration."""

    subject: str
    kind: str
    actual: torch.Tensor | None
    expected: torch.Tensor
    tolerance: Callable[[], float]


class ReferenceChecker(AgreementChecker):
    """Also checks losses, gradients and updates, each from a state that was itself checked.

    With a `device`, the reference runs there in float32, for a model too large for a CPU.
    `grouped` gives what `optimizer` takes, where that is not just the parameters that train.
    """

    #: More draws only widen tolerances, so they stop once each error is within this share of its
    #: own. Less than 1 gives the same verdicts, and measures how close they were.
    enough = 1.0

    def __init__(
        self,
        rank: Rank,
        model: nn.Module,
        *,
        precision: Precision,
        loss: Loss,
        optimizer: MakeOptimizer,
        twin: Callable[[nn.Module], nn.Module] | None,
        grouped: Callable[[nn.Module], Iterable] | None = None,
        schedule: Schedule | None = None,
        tolerances: Mapping[str, float] | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(rank, model)
        self._precision, self._draws = precision, DRAWS // 4 if device else DRAWS
        self._overrides = Overrides(tolerances, self._names)
        widest = max((p.dtype for p in model.parameters()), key=_float_bits)
        self._as_built = self._exact = ReferenceModel(copy_on_cpu(model), loss, widest, device)
        if device is None:
            self._exact = ReferenceModel(copy_on_cpu(model, torch.float64), loss, torch.float64)
        self._twin = twin and ReferenceModel(
            twin(copy.deepcopy(model).to(rank.device)), loss, precision.dtype
        )
        parts = grouped or (lambda made: [p for p in made.parameters() if p.requires_grad])
        self.optimizer = ReferenceOptimizer(
            model,
            lambda made: optimizer(parts(made)),
            schedule,
            torch.float32 if device else torch.float64,
        )
        #: The parameters, as the run held them when they were last checked.
        self.weights = _snapshot(named_parameters(model))
        self._gradients: Tensors = {}
        #: The largest share of its tolerance that a loss, gradient or common factor has used.
        self.tolerance_used = 0.0
        #: The gradients whose tolerance was over their own size, such as those that are truly zero.
        self.mere_noise: set[str] = set()

    def stop_dropout(self, inputs: Any) -> list[str]:
        """Take the modules that draw random numbers out of training mode, and name them."""
        plain = self._as_built
        probe = copy.deepcopy(plain.model).to(plain.device)
        names = random_modules(probe, move_batch(inputs, plain.device, plain.dtype))
        for kept in filter(None, (plain, self._exact, self._twin)):
            for name, module in kept.model.named_modules():
                module.training &= name not in names
        return names

    def after_backward(
        self, when: str, losses: torch.Tensor, gradients: NamedTensors, step: StepData
    ) -> None:
        actual = _snapshot(gradients)
        batches, mine = step()
        # The run sees its inputs rounded, so that is no error of its own.
        batches = move_batch(batches, torch.device("cpu"), self._precision.dtype)
        exact = self._evaluate(batches)
        references = [("", self._precision, exact)]
        if self._twin:
            references.append(("twin_", TWIN, self._twin.evaluate(self.weights.items(), batches)))
        for prefix, precision, expected in references:
            calibration = self._calibration(precision, exact, batches)
            found = Evaluation(losses.cpu(), actual)
            expected = expected._replace(losses=expected.losses[mine])
            pairs = self._pairs(found, expected, calibration, is_twin=bool(prefix))
            with _sized("gradients", actual, expected.gradients):
                self._settle(when, prefix, pairs, calibration)
        self._gradients = {name: actual[name] for name in self._trained if name in actual}

    def _evaluate(self, batches: Sequence[Batch]) -> Evaluation:
        try:
            return self._exact.evaluate(self.weights.items(), batches)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            if self._exact is self._as_built:
                raise
        # If float64 was not the trouble, this raises it again.
        self._exact = self._as_built
        evaluation = self._exact.evaluate(self.weights.items(), batches)
        self._rank.label("reference not in float64: the model doesn't run in it")
        return evaluation

    def _calibration(
        self, precision: Precision, exact: Evaluation, batches: Sequence[Batch]
    ) -> Calibration:
        def perturbed(seed: int) -> Evaluation:
            rounded = ((name, w.to(precision.dtype)) for name, w in self.weights.items())
            return self._as_built.evaluate(rounded, batches, Rounding(precision, seed))

        return Calibration(precision, exact, perturbed, self._draws)

    def _pairs(
        self, found: Evaluation, expected: Evaluation, calibration: Calibration, is_twin: bool
    ) -> list[_Pair]:
        def loss_tolerance() -> float:
            usual = TWIN.loss_tolerance if is_twin else calibration.loss(largest(expected.losses))
            # Some models add up their own loss in 16 bits.
            return max(usual, 2 * torch.finfo(found.losses.dtype).eps)

        def gradient_tolerance(name: str) -> float:
            if not is_twin:
                return calibration.gradient(name)
            # Its own size is the measure, and that is mere rounding where the true one is zero.
            size = (calibration.sizes[name] or 1) / (largest(expected.gradients[name]) or 1)
            return max(TWIN.gradient_tolerance, calibration.gradient(name) * size)

        pairs = [_Pair(LOSS, "loss_error", found.losses, expected.losses, loss_tolerance)]
        for name in self._names:
            subject, gradient = f"gradient of {name}", found.gradients.get(name)
            if name in expected.gradients and name in calibration.sizes:
                tolerance = functools.partial(gradient_tolerance, name)
                pairs.append(
                    _Pair(subject, "gradient_error", gradient, expected.gradients[name], tolerance)
                )
            elif gradient is not None:
                subject += f", which is {'unused' if name in self._trained else 'frozen'},"
                zeros = torch.zeros_like(self.weights[name])
                pairs.append(_Pair(subject, "gradient_error", gradient, zeros, lambda: 0.0))

        usual = {
            name: gradient
            for name, gradient in expected.gradients.items()
            if self._overrides.get(f"gradient of {name}") is None
        }
        factor, rest = fit(found.gradients, usual)
        # A loss in 16 bits rounds the one number that all gradients come from.
        least = torch.finfo(found.losses.dtype).eps / 2 + rest / 10
        one = torch.ones((), dtype=torch.float64)
        pairs.append(_Pair(FACTOR, "", one * factor, one, lambda: least + calibration.factor()))
        return pairs

    def _settle(self, when: str, prefix: str, pairs: list[_Pair], calibration: Calibration) -> None:
        def tolerance(pair: _Pair) -> float:
            return self._overrides.get(pair.subject, pair.tolerance())

        errors = [
            (pair, relative_error(pair.actual, pair.expected))
            for pair in pairs
            if pair.actual is not None and pair.actual.shape == pair.expected.shape
        ]
        while any(e > self.enough * tolerance(pair) for pair, e in errors) and calibration.draw():
            pass
        comparison = Comparison(self._rank, when, self.replicas)
        against = ", against the single-process twin," if prefix else ""
        for pair in pairs:
            subject = pair.subject.removesuffix(",") + against if against else pair.subject
            limit, replicated = tolerance(pair), pair.kind == "gradient_error"
            error = comparison.add(
                subject, pair.actual, pair.expected, limit, replicated=replicated
            )
            self.tolerance_used = max(self.tolerance_used, error / limit if limit else 0.0)
            if limit >= 1 and replicated:
                self.mere_noise.add(pair.subject)
            elif pair.kind:
                self._note(prefix + pair.kind, error)
        comparison.settle()

    def after_update(
        self,
        when: str,
        parameters: NamedTensors,
        max_norm: float | None = None,
        norm: float | None = None,
    ) -> None:
        """`max_norm` is what the run clips to, and `norm` what it says that the gradients had."""
        actual = _snapshot(parameters)
        comparison = Comparison(self._rank, when, self.replicas)
        true_norm = math.hypot(*(float(g.double().norm()) for g in self._gradients.values()))
        if norm is not None:
            # Libraries take it in the gradients' own type.
            tolerance = self._overrides.get(NORM, max(5e-5, torch.finfo(self._precision.dtype).eps))
            given, true = torch.tensor([norm, true_norm], dtype=torch.float64)
            comparison.add(NORM, given, true, tolerance, replicated=False)
        factor = clipping_factor(norm or true_norm, max_norm) if max_norm else 1.0
        self.optimizer.step(self._gradients, factor)
        for name, weight in self.optimizer.weights.items():
            subject, found = f"parameter {name}", actual.get(name)
            usual = 0.0 if found is None else parameter_tolerance(found.dtype)
            tolerance = self._overrides.get(subject, usual if name in self._trained else 0.0)
            subject += "" if name in self._trained else ", which is frozen,"
            self._note("parameter_error", comparison.add(subject, found, weight, tolerance))
        with _sized("updates", actual, self.optimizer.weights, since=self.weights):
            comparison.settle()
        self.weights = actual

    def unchanged(self, when: str, parameters: NamedTensors) -> None:
        actual = _snapshot(parameters)
        comparison = Comparison(self._rank, when, self.replicas)
        for name, weight in self.weights.items():
            comparison.add(f"parameter {name}", actual.get(name), weight)
        comparison.settle()

    def exported(self, when: str, state: Mapping[str, torch.Tensor] | None) -> None:
        """A whole state dictionary holds the last checked weights. Only rank 0 needs to have it."""
        comparison = Comparison(self._rank, when)
        model = self._as_built.model
        first_names = {parameter: name for name, parameter in named_parameters(model)}
        for name, tensor in model.state_dict(keep_vars=True).items():
            weight = self.weights[first_names[tensor]] if tensor in first_names else None
            if state is None and self._rank.index:
                comparison.add(name, tensor.detach())
                continue
            found = (state or {}).get(name)
            if weight is not None and found is not None and found.dtype == self._precision.dtype:
                weight = weight.to(found.dtype)
            comparison.add(name, found, weight)
        comparison.settle()

    def _note(self, kind: str, error: float) -> None:
        self.worst[kind] = max(self.worst.get(kind, 0.0), error)


@contextlib.contextmanager
def _sized(
    what: str, actual: Tensors, expected: Mapping[str, torch.Tensor], since: Tensors | None = None
) -> Iterator[None]:
    """Ends a failure's message with how the whole compares, which tells one fault from another."""
    try:
        yield
    except WrongResult as wrong:
        names = [n for n, e in expected.items() if n in actual and actual[n].shape == e.shape]
        factor, rest = fit(
            *(
                {n: side[n].detach().double() - since[n] if since else side[n] for n in names}
                for side in (actual, expected)
            )
        )
        if not (names and math.isfinite(factor + rest)):
            raise
        if rest < abs(factor) * min(0.2, abs(factor - 1) / 2):
            size = f"the {what} are {factor:.4g} times the reference's"
        else:
            size = f"the {what}' norm is {math.hypot(factor, rest):.3g} of the reference's"
        raise WrongResult(f"{wrong}; {size}", wrong.culprits) from None


def _float_bits(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits if dtype.is_floating_point else 0


def _snapshot(read: Iterable[tuple[str, torch.Tensor | None]]) -> Tensors:
    return {name: t.detach().to("cpu", copy=True) for name, t in read if t is not None}
