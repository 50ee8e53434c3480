"""The operators that the dtensor suite runs, in families, with the shapes of their inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

#: The inputs' shapes, and a function of them. Each letter is a dimension, with a < b < c.
#: "ab<c" holds integers below c, and any other input holds floats.
Operator = tuple[str, Callable[..., Any]]


def _assigned(x: Any, y: Any) -> Any:
    x = x.clone()
    x[1] = y
    return x


def _clipped(x: Any, y: Any, order: float, foreach: bool) -> Any:
    weights = [torch.zeros_like(x), torch.zeros_like(y)]
    for weight, gradient in zip(weights, (x, y), strict=True):
        weight.grad = gradient.detach().clone()
    norm = torch.nn.utils.clip_grad_norm_(weights, 0.5, order, foreach=foreach)
    return norm, *(weight.grad for weight in weights)


def _stepped(kind: Any, x: Any, gradient: Any, **options: Any) -> Any:
    weight = x.detach().clone()
    weight.grad = gradient.detach().clone()
    optimizer = kind([weight], lr=0.1, weight_decay=0.1, **options)
    optimizer.step()
    optimizer.step()
    return weight


#: A family is a case. Operators with a bug that no release fixes are kept apart from sound ones.
FAMILIES: dict[str, dict[str, Operator]] = {
    "pointwise": {
        "add": ("ab ab", lambda x, y: torch.add(x, y, alpha=2)),
        "add a number": ("ab", lambda x: x + 1.5),
        "subtract from a number": ("ab", lambda x: 1.5 - x),
        "mul": ("ab b", torch.mul),
        "mul by a number": ("ab", lambda x: x * -2),
        "div": ("ab ab", torch.div),
        "neg": ("ab", torch.neg),
        "pow": ("ab", lambda x: x**2),
        "gelu": ("ab", F.gelu),
        "clamp": ("ab", lambda x: x.clamp(-0.5, 0.5)),
        "maximum": ("ab b", torch.maximum),
        "where": ("ab b", lambda x, y: torch.where(x > 0, x, y)),
        "masked_fill": ("ab", lambda x: x.masked_fill(x > 0, 2)),
        "to int64": ("ab", lambda x: x.long()),
        "to float64": ("ab", lambda x: x.double()),
    },
    "in-place": {
        "add_": ("ab ab", lambda x, y: x.clone().add_(y)),
        "add_ a number": ("ab", lambda x: x.clone().add_(1.5)),
        "mul_": ("ab b", lambda x, y: x.clone().mul_(y)),
        "clamp_": ("ab", lambda x: x.clone().clamp_(-0.5, 0.5)),
        "copy_": ("ab b", lambda x, y: x.clone().copy_(y)),
        "fill_": ("ab", lambda x: x.clone().fill_(2)),
        "zero_": ("ab", lambda x: x.clone().zero_()),
    },
    "creation": {
        "ones_like": ("ab", torch.ones_like),
        "full_like": ("ab", lambda x: torch.full_like(x, 3)),
        "new_ones": ("ab", lambda x: x.new_ones(x.shape)),
        "new_zeros": ("ab", lambda x: x.new_zeros(x.shape[::-1])),
    },
    "sums": {
        "sum": ("ab", torch.sum),
        "sum of a dimension": ("abc", lambda x: x.sum(1)),
        "sum that keeps dimensions": ("abc", lambda x: x.sum((0, -1), keepdim=True)),
        "mean": ("ab", torch.mean),
        "mean of a dimension": ("abc", lambda x: x.mean(-2)),
        "all": ("ab", lambda x: (x > -1).all(0)),
        "any": ("ab", lambda x: (x > 1).any(1)),
    },
    "statistics": {
        "var": ("ab", lambda x: x.var(0)),
        "std": ("ab", torch.std),
        "norm": ("ab", torch.linalg.vector_norm),
        "1-norm of a dimension": ("ab", lambda x: torch.linalg.vector_norm(x, 1, 0)),
        "logsumexp": ("ab", lambda x: x.logsumexp(1)),
        "cumsum": ("ab", lambda x: x.cumsum(0)),
    },
    "cumulative": {
        "cumsum of the last dimension": ("ab", lambda x: x.cumsum(-1)),
        "prod": ("ab", lambda x: x.prod(0)),
    },
    # A reduction's result is still partial when the next operator meets it.
    "chains": {
        "sum, plus a number": ("ab", lambda x: x.sum() + 1.5),
        "mean, squared": ("ab", lambda x: x.mean(0) ** 2),
        "norm, plus a number": ("ab", lambda x: torch.linalg.vector_norm(x) + 1.5),
        "norm, negated": ("ab", lambda x: torch.linalg.vector_norm(x) * -2),
        "sum of norms": ("ab", lambda x: torch.linalg.vector_norm(x, dim=0).sum()),
        "max, minus min": ("ab", lambda x: x.max() - x.min()),
        "max of sums": ("ab", lambda x: x.sum(0).max()),
        "mm, then relu": ("ab bc", lambda x, y: (x @ y).relu()),
    },
    "distances": {
        "infinity norm": ("ab", lambda x: torch.linalg.vector_norm(x, torch.inf)),
        "mse_loss": ("ab ab", F.mse_loss),
    },
    "extremes": {
        "max": ("ab", torch.max),
        "amin": ("ab", lambda x: x.amin(0)),
        "max of a dimension": ("ab", lambda x: x.max(1)),
        "argmax": ("ab", torch.argmax),
        "argmin of a dimension": ("ab", lambda x: x.argmin(0)),
        "topk": ("ab", lambda x: x.topk(2)),
        "sort": ("ab", lambda x: x.sort(0)),
    },
    "products": {
        "mm": ("ab bc", torch.mm),
        "bmm": ("abc acb", torch.bmm),
        "matmul": ("abc cb", torch.matmul),
        "linear": ("ab cb c", F.linear),
        "dot": ("b b", torch.dot),
        "einsum": ("ab cb", lambda x, y: torch.einsum("ab,cb->ca", x, y)),
    },
    "views": {
        "flatten": ("abc", lambda x: x.flatten(0, 1)),
        "reshape": ("ab", lambda x: x.reshape(x.shape[::-1])),
        "view": ("ab", lambda x: x.view(x.shape[0], 1, -1)),
        "permute": ("abc", lambda x: x.permute(2, 0, 1)),
        "transpose": ("ab", lambda x: x.t().contiguous()),
        "squeeze": ("ab", lambda x: x.unsqueeze(-2).squeeze(1)),
        "squeeze all": ("ab", lambda x: x.unsqueeze(0).squeeze()),
        "expand": ("ab", lambda x: x.unsqueeze(1).expand(-1, 4, -1)),
        "repeat": ("ab", lambda x: x.repeat(2, 1)),
    },
    "pieces": {
        "slice": ("ab", lambda x: x[1:, ::2]),
        "select": ("abc", lambda x: x[:, -1]),
        "split": ("ab", lambda x: x.split(2, -1)),
        "unbind": ("ab", lambda x: x.unbind(0)),
        "cat": ("ab ac", lambda x, y: torch.cat([x, y], -1)),
        "stack": ("ab ab", lambda x, y: torch.stack([x, y], 1)),
        "stack last": ("ab ab", lambda x, y: torch.stack([x, y], -1)),
    },
    "moves": {
        "flip": ("ab", lambda x: x.flip(0)),
        "roll": ("ab", lambda x: x.roll(1, 1)),
        "tril": ("ab", torch.tril),
        "pad": ("ab", lambda x: F.pad(x, (1, 2), value=1)),
    },
    "indexing": {
        "embedding": ("ab<c cb", F.embedding),
        "gather": ("ac ab<c", lambda x, index: x.gather(1, index)),
        "index": ("bc a<b", lambda x, index: x[index]),
        "index_select": ("ac b<c", lambda x, index: x.index_select(1, index)),
        "scatter_add": ("ac ab<c ab", lambda x, index, y: x.scatter_add(1, index, y)),
    },
    "assignment": {"setitem": ("ab b", _assigned)},
    "layers": {
        "softmax": ("ab", lambda x: x.softmax(-1)),
        "log_softmax": ("ab", lambda x: x.log_softmax(0)),
        "layer_norm": ("abc c c", lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
        "rms_norm": ("ac c", lambda x, w: F.rms_norm(x, w.shape, w)),
        "normalize": ("ab", F.normalize),
    },
    "losses": {
        "cross_entropy": ("bc b<c", F.cross_entropy),
        "summed cross_entropy": ("bc b<c", lambda x, y: F.cross_entropy(x, y, reduction="sum")),
        "cross_entropy that ignores a class": (
            "ca c<a",
            lambda x, y: F.cross_entropy(x, y, ignore_index=1),
        ),
    },
    "optimizers": {
        "clip_grad_norm_": ("ab c", lambda x, y: _clipped(x, y, 2, False)),
        "clip_grad_norm_ by foreach": ("ab c", lambda x, y: _clipped(x, y, 2, True)),
        "clip_grad_norm_ at infinity": ("ab c", lambda x, y: _clipped(x, y, torch.inf, True)),
        "SGD": ("ab", lambda x: _stepped(torch.optim.SGD, x, x, momentum=0.9, foreach=True)),
        "AdamW": ("ab", lambda x: _stepped(torch.optim.AdamW, x, x, eps=0.1, foreach=True)),
    },
}
