"""Hugging Face's Trainer and accelerate: updates, epochs, resuming and evaluation."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader

from harness import Rank, suite
from harness.training import check_close, share_files
from harness.training.accelerate_state import new_accelerator, own_accelerate_state
from harness.training.engines import own_deepspeed_groups
from harness.training.epochs import Epoch, check_order, check_resumed, check_samples
from harness.training.language_models import (
    IGNORED,
    MODELS,
    Sample,
    collate,
    indexes_in,
    item_losses,
    logits_of,
    losses_of,
    new_model,
    new_samples,
)
from harness.training.updates import (
    Updates,
    expect_close,
    expect_equal,
    from_every_rank,
    weights_of,
)
from harness.training.variations import Variations

RANKS: list[int | str] = [2, "all"]
NEEDS = ["accelerate", "transformers.trainer", "transformers.models.llama.modeling_llama"]
NO_BENCH: dict[str, list[int]] = {"ranks": []}
BATCH, LEARNING_RATE = 2, 0.2
#: Well under these models' norms, so that every step is clipped.
CLIP = 0.1


@dataclass(frozen=True)
class Step:
    epoch: int
    #: The samples of each of this rank's microbatches.
    batches: list[list[int]]
    weights: dict[str, torch.Tensor]


class Run:
    """A Trainer, with notes on what its model is given and on what each step leaves."""

    def __init__(
        self, rank: Rank, model: Any, samples: Any, loss_function: Any = None, **arguments: Any
    ) -> None:
        from transformers import Trainer, TrainerCallback, TrainingArguments

        defaults = {
            "output_dir": str(rank.scratch / "output"),
            "use_cpu": rank.device.type == "cpu",
            "ddp_backend": rank.backend,
            "seed": rank.seed,
            "per_device_train_batch_size": BATCH,
            "num_train_epochs": 1,
            "optim": "sgd",
            "learning_rate": LEARNING_RATE,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        self.arguments = TrainingArguments(**defaults | arguments)
        expect_equal("Trainer's world size", self.arguments.world_size, rank.world_size)
        self.steps: list[Step] = []
        self.tokens = 0
        steps, batches, epochs = self.steps, [], []

        def note_batch(module: Any, _: object, inputs: Sample) -> None:
            if module.training:
                batches.append(indexes_in(inputs["input_ids"]))
                self.tokens += inputs["input_ids"].numel()

        class Notes(TrainerCallback):
            def on_epoch_end(self, *_: object, **__: object) -> None:
                epochs.append(len(steps))

            def on_step_end(self, *_: object, **__: object) -> None:
                steps.append(Step(len(epochs), batches[:], weights_of(model)))
                batches.clear()

        model.register_forward_pre_hook(note_batch, with_kwargs=True)
        options = {"compute_loss_func": loss_function} if loss_function else {}
        self.trainer = Trainer(
            model, self.arguments, collate, train_dataset=samples, callbacks=[Notes()], **options
        )

    def train(self, **options: Any) -> Run:
        self.trainer.train(**options)
        if self.arguments.deepspeed:
            wrapper = type(self.trainer.model_wrapped).__name__
            expect_equal("what trained the model", wrapper, "DeepSpeedEngine")
        return self

    def epochs(self) -> list[Epoch]:
        """The batches that went into an update, on all ranks."""
        by_epoch = itertools.groupby(self.steps, lambda step: step.epoch)
        mine = [[batch for step in steps for batch in step.batches] for _, steps in by_epoch]
        return list(zip(*from_every_rank(mine), strict=True))


def check_training(
    rank: Rank, model: str, samples: list[Sample], loss_function: Any = None, **arguments: Any
) -> None:
    """Each update, and what is logged of it, is that of one process given the same samples."""
    network = new_model(model, rank.seed)
    reference = Updates(network, lr=LEARNING_RATE)
    run = Run(rank, network, samples, loss_function, **arguments).train()
    settings, history = run.arguments, run.trainer.state.log_history
    losses, norms = [], []
    with Variations(rank) as variations:
        for number, step in enumerate(run.steps):
            loss = step_loss(reference.model, samples, from_every_rank(step.batches), settings)
            rate = LEARNING_RATE * (1 - number / len(run.steps))  # The default schedule.
            with variations.attempt("update"):
                reference.check(loss, step.weights, lr=rate, clip=settings.max_grad_norm)
            losses.append(loss.item())
            norms.append(reference.norm)
        with variations.attempt("logged loss"):
            expect_equal("the number of steps", len(losses), run.trainer.state.max_steps)
            for number, (logs, right) in enumerate(zip(history, losses, strict=False), start=1):
                expect_close(f"the loss of step {number}", logs["loss"], right, 2e-4)
            expect_close("train_loss", history[-1]["train_loss"], sum(losses) / len(losses), 2e-4)
        if settings.max_grad_norm:
            with variations.attempt("logged grad_norm"):
                for number, (logs, right) in enumerate(zip(history, norms, strict=False), start=1):
                    expect_close(f"the norm of step {number}", logs["grad_norm"], right, 1e-3)


def step_loss(model: Any, samples: Sequence[Sample], batches: Epoch, settings: Any) -> torch.Tensor:
    """Every token of a step counts the same, whichever microbatch it is in."""
    indexes = [index for own in batches for batch in own for index in batch]
    chosen = [samples[index] for index in indexes]
    of = dict(zip(indexes, losses_of(model, chosen, settings.label_smoothing_factor), strict=True))
    if not hasattr(model, "config"):  # Trainer knows nothing of its tokens.
        groups = [batch for own in batches for batch in own]
    elif getattr(settings, "average_tokens_across_devices", False):
        groups = [indexes]
    else:
        groups = [[index for batch in own for index in batch] for own in batches]
    return torch.stack([torch.cat([of[i] for i in group]).mean() for group in groups]).mean()


@suite(ranks=RANKS, model=MODELS, accumulation=[1, 3], clip=[False, True], needs=NEEDS)
@suite.options(
    quick={"ranks": [2], "model": ["llama", "gpt2", "custom"], "accumulation": [3]}, bench=NO_BENCH
)
@own_accelerate_state()
def trainer(rank: Rank, model: str, accumulation: int, clip: bool) -> None:
    """Samples of unequal length, in microbatches on several ranks, train as one batch does."""
    samples = new_samples(model, 3 * accumulation * BATCH * rank.world_size, rank.seed)
    check_training(
        rank, model, samples, gradient_accumulation_steps=accumulation, max_grad_norm=CLIP * clip
    )


@suite(ranks=RANKS, model=["llama", "custom"], stage=[1, 2], needs=[*NEEDS, "deepspeed"])
@suite.options(quick={"ranks": []}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_deepspeed(rank: Rank, model: str, stage: int) -> None:
    """With ZeRO beneath it, a step's loss is still divided just once by its microbatches."""
    automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    config = {"zero_optimization": {"stage": stage}} | dict.fromkeys(automatic, "auto")
    samples = new_samples(model, 9 * BATCH * rank.world_size, rank.seed)
    options: dict[str, Any] = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.0}
    with own_deepspeed_groups(rank):
        check_training(rank, model, samples, deepspeed=config, **options)


def summed_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: int) -> torch.Tensor:
    return item_losses(outputs["logits"], labels).sum() / num_items_in_batch


#: What a user may ask of the loss, as arguments of `check_training`.
LOSSES: dict[str, dict[str, Any]] = {
    "each-rank": {"average_tokens_across_devices": False},
    "all-ranks": {"average_tokens_across_devices": True},
    "function": {"loss_function": summed_loss},
    "smoothed": {"label_smoothing_factor": 0.1},
    "recomputed": {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
    },
    "no-prompts": {},
}


@suite(ranks=RANKS, loss=list(LOSSES), needs=NEEDS)
@suite.options(quick={"ranks": [2], "loss": ["all-ranks", "function"]}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_loss(rank: Rank, loss: str) -> None:
    """Each way to get a language model's loss is divided by the right number of tokens."""
    import transformers

    if loss in ("each-rank", "all-ranks", "function") and not hasattr(
        transformers.TrainingArguments, "average_tokens_across_devices"
    ):
        rank.skip(f"it needs transformers 4.47 or newer; this is {transformers.__version__}")
    samples = new_samples("llama", 6 * BATCH * rank.world_size, rank.seed, loss != "no-prompts")
    check_training(rank, "llama", samples, gradient_accumulation_steps=3, **LOSSES[loss])


@suite(ranks=RANKS, model=["llama", "custom"], needs=NEEDS)
@suite.options(quick={"ranks": [2]}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_last_step(rank: Rank, model: str) -> None:
    """An epoch's last step, which has fewer microbatches, is their mean all the same."""
    samples = new_samples(model, 5 * BATCH * rank.world_size, rank.seed)
    check_training(rank, model, samples, gradient_accumulation_steps=3, num_train_epochs=2)


@suite(ranks=[2, 3, "all"], accumulation=[1, 4], needs=NEEDS)
@suite.options(quick={"ranks": [2], "accumulation": [4]}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_epochs(rank: Rank, accumulation: int) -> None:
    """Every sample goes into an update in every epoch, whatever divides what."""
    round_ = BATCH * rank.world_size
    with Variations(rank) as variations:
        for size in (8 * round_, 7 * round_, 5 * round_ + 1, 3 * round_ - 1):
            run = Run(
                rank,
                new_model("custom", rank.seed),
                new_samples("custom", size, rank.seed),
                gradient_accumulation_steps=accumulation,
                num_train_epochs=2,
                include_num_input_tokens_seen=True,
            ).train()
            epochs, batches = run.epochs(), math.ceil(size / round_)
            variation = f"{batches} batches in steps of {accumulation}"
            with variations.attempt("samples", variation):
                for epoch in epochs:
                    check_samples(epoch, size, padded=-size % round_)
                expect_equal("the number of epochs", len(epochs), 2)
            with variations.attempt("steps", variation):
                whole, rest = divmod(batches, accumulation)
                expected = [accumulation] * whole + [rest] * bool(rest)
                actual = [len(step.batches) for step in run.steps]
                expect_equal("the microbatches of each step", actual, 2 * expected)
            tokens = sum(from_every_rank(run.tokens))
            with variations.attempt("tokens", variation):
                counted = run.trainer.state.num_input_tokens_seen
                expect_equal("num_input_tokens_seen", counted, tokens)


@suite(ranks=RANKS, argument=["seed", "data_seed"], needs=NEEDS)
@suite.options(quick={"ranks": [2], "argument": ["seed"]}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_order(rank: Rank, argument: str) -> None:
    """The seed decides the order of the samples, and each epoch has another."""
    samples = new_samples("custom", 12 * rank.world_size, rank.seed)
    options = {"num_train_epochs": 2, "per_device_train_batch_size": 6}

    def epochs(seed: int) -> list[Epoch]:
        model = new_model("custom", rank.seed)
        return Run(rank, model, samples, None, **options, **{argument: seed}).train().epochs()

    check_order(epochs, rank.seed)


#: The step to resume from, where an epoch has three.
STOPS = {"first-epoch": 1, "between-epochs": 3, "second-epoch": 4}


@suite(
    ranks=RANKS,
    stop=list(STOPS),
    last_step=["whole", "short"],
    model=["custom", "gpt2"],
    needs=NEEDS,
)
@suite.options(quick={"ranks": [2], "last_step": ["whole"], "model": ["custom"]}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_resume(rank: Rank, stop: str, last_step: str, model: str) -> None:
    """A resumed run goes on as one that never stopped: samples, dropout, schedule and AdamW."""
    if rank.device.type == "cpu":
        # Transformers 4 can't load to "cpu:0", its usual name. `trainer_save` shows that.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    done, batches = STOPS[stop], 6 if last_step == "whole" else 5
    samples = new_samples(model, batches * BATCH * rank.world_size, rank.seed)
    options = {
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # Or noise in a gradient of zero would become a whole step.
    }
    saving = {"save_strategy": "steps", "save_steps": done}
    first = Run(rank, new_model(model, rank.seed, 0.1), samples, None, **options, **saving).train()
    directory = rank.scratch / "output" / f"checkpoint-{done}"
    share_files(rank, directory)
    second = Run(rank, new_model(model, rank.seed + 1, 0.1), samples, None, **options)
    second.train(resume_from_checkpoint=str(directory))

    resumed, uninterrupted = (
        from_every_rank([batch for step in steps for batch in step.batches])
        for steps in (second.steps, first.steps[done:])
    )
    with Variations(rank) as variations:
        with variations.attempt("samples"):
            check_resumed(resumed, uninterrupted)
        if resumed == uninterrupted:
            with variations.attempt("weights"):
                ends = second.steps[-1].weights, first.steps[-1].weights
                check_close(rank, *ends, 1e-4, "at the end of the resumed run")


@suite(ranks=RANKS, model=["llama", "gpt2"], needs=NEEDS)
@suite.options(quick={"ranks": []}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_save(rank: Rank, model: str) -> None:
    """A checkpoint holds its own step's weights, for `from_pretrained` and for a resume."""
    samples = new_samples(model, 2 * BATCH * rank.world_size, rank.seed)
    network = new_model(model, rank.seed)
    first = Run(rank, network, samples, save_strategy="steps", save_steps=1).train()
    directory = rank.scratch / "output" / "checkpoint-1"
    share_files(rank, directory)
    with Variations(rank) as variations:
        # Otherwise it downloads kernels from the Hub, and only its weights are read.
        offline = mock.patch.dict(os.environ, USE_HUB_KERNELS="NO")
        with variations.attempt("from_pretrained"), offline:
            loaded = weights_of(type(network).from_pretrained(directory))
            expect_equal("the list of parameters", list(loaded), list(first.steps[0].weights))
            check_close(rank, loaded, first.steps[0].weights, 0, "loaded")
        with variations.attempt("resume"):
            second = Run(rank, new_model(model, rank.seed + 1), samples)
            second.train(resume_from_checkpoint=str(directory))
            check_close(rank, second.steps[-1].weights, first.steps[-1].weights, 1e-4, "at the end")


@suite(ranks=[2, 3, "all"], model=["llama", "bert"], needs=NEEDS)
@suite.options(quick={"ranks": [2], "model": ["llama"]}, bench=NO_BENCH)
@own_accelerate_state()
def trainer_predict(rank: Rank, model: str) -> None:
    """`predict` gives each sample's result once, in order, however batches are padded."""
    network = new_model(model, rank.seed)
    reference = Updates(network, lr=0).model.eval()
    round_ = BATCH * rank.world_size
    with Variations(rank) as variations:
        for size, held in itertools.product([2 * round_, 2 * round_ + 1, round_ - 1], [None, 1]):
            samples = new_samples(model, size, rank.seed)
            options = {"per_device_eval_batch_size": BATCH, "eval_accumulation_steps": held}
            output = Run(rank, network, None, None, **options).trainer.predict(samples)
            variation = f"{size} samples and eval_accumulation_steps={held}"
            batch = collate(samples)
            with variations.attempt("predictions", variation), torch.no_grad():
                logits, expected = torch.as_tensor(output.predictions), logits_of(reference, batch)
                expect_equal("the shape", list(logits.shape), list(expected.shape))
                expect_equal("label_ids", output.label_ids.tolist(), batch["labels"].tolist())
                kept = batch["attention_mask"].bool() if model == "llama" else ...
                check_close(rank, {"logits": logits[kept]}, {"logits": expected[kept]}, 1e-3)
        # With as many labels in every sample, there is only one mean that a loss can be.
        samples = [
            s | {"labels": last_label(s["labels"])} for s in new_samples(model, 2 * round_, 0)
        ]
        metrics = Run(rank, network, None, per_device_eval_batch_size=BATCH).trainer.evaluate(
            samples
        )
        with variations.attempt("eval_loss"):
            loss = torch.cat(losses_of(reference, samples)).mean().item()
            expect_close("it", metrics["eval_loss"], loss, 1e-4)


def last_label(labels: torch.Tensor) -> torch.Tensor:
    return (
        labels.where(torch.arange(len(labels)) == len(labels) - 1, IGNORED)
        if labels.ndim
        else labels
    )


class Loop:
    """The training loop of accelerate's tutorial."""

    def __init__(
        self, rank: Rank, model: Any, samples: Any, accumulation: int, **options: Any
    ) -> None:
        self.accelerator = new_accelerator(
            rank, gradient_accumulation_steps=accumulation, **options
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9)
        # A prepared schedule takes a step for each rank.
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, rank.world_size, gamma=0.8)
        loader = DataLoader(samples, BATCH, shuffle=True, collate_fn=collate)
        self.model, self.optimizer, self.loader, self.schedule = self.accelerator.prepare(
            model, optimizer, loader, schedule
        )

    def epoch(self, clip: float) -> list[Step]:
        accelerator, steps, batches = self.accelerator, [], []
        for batch in self.loader:
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(**batch)["loss"])
                if accelerator.sync_gradients and clip:
                    accelerator.clip_grad_norm_(self.model.parameters(), clip)
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
            batches.append(indexes_in(batch["input_ids"]))
            if accelerator.sync_gradients:
                steps.append(Step(0, batches, weights_of(accelerator.unwrap_model(self.model))))
                batches = []
        return steps


@suite(
    ranks=RANKS,
    accumulation=[1, 3],
    clip=[False, True],
    precision=["fp32", "bf16"],
    resume=[False, True],
    needs=["accelerate"],
)
@suite.options(sample=True, quick={"ranks": [2], "accumulation": [3]}, bench=NO_BENCH)
@own_accelerate_state()
def accelerate(rank: Rank, accumulation: int, clip: bool, precision: str, resume: bool) -> None:
    """A prepared model, optimizer, schedule and loader train as one process does."""
    from accelerate import DistributedDataParallelKwargs

    batches = accumulation + 2  # With accumulation, an epoch ends on a short step.
    samples = new_samples("custom", batches * BATCH * rank.world_size, rank.seed)
    options = {
        "mixed_precision": "no" if precision == "fp32" else precision,
        "kwargs_handlers": [DistributedDataParallelKwargs(find_unused_parameters=True)],
    }
    model = new_model("custom", rank.seed)
    reference = Updates(model, precision, lr=LEARNING_RATE, momentum=0.9)
    loop = Loop(rank, model, samples, accumulation, **options)
    steps = loop.epoch(CLIP * clip)
    if resume:
        loop.accelerator.save_state(str(rank.scratch / "state"))
        share_files(rank, rank.scratch / "state")
        loop = Loop(rank, new_model("custom", rank.seed + 1), samples, accumulation, **options)
        loop.accelerator.load_state(str(rank.scratch / "state"))
    steps += loop.epoch(CLIP * clip)

    expect_equal("the number of steps", len(steps), 2 * math.ceil(batches / accumulation))
    for number, step in enumerate(steps):
        everyone = [batch for own in from_every_rank(step.batches) for batch in own]
        losses = [losses_of(reference.model, [samples[i] for i in batch]) for batch in everyone]
        # accelerate divides a short step's loss by the whole number of microbatches too.
        loss = torch.stack([torch.cat(own).mean() for own in losses]).sum()
        loss = loss / accumulation / rank.world_size
        reference.check(loss, step.weights, lr=LEARNING_RATE * 0.8**number, clip=CLIP * clip)


@suite(ranks=[2, 3, "all"], needs=["accelerate"])
@suite.options(quick={"ranks": [2]}, bench=NO_BENCH)
@own_accelerate_state()
def accelerate_operations(rank: Rank) -> None:
    """accelerate's own collectives, on the nested values that scripts give them."""
    from accelerate import utils

    accelerator, me, everyone = new_accelerator(rank), rank.index, range(rank.world_size)

    def rows(index: int, count: int = 2) -> torch.Tensor:
        return torch.arange(3.0 * count, device=rank.device).view(count, 3) + 12 * index

    total, last = sum(map(rows, everyone), 0 * rows(0)), rank.world_size - 1
    padded = torch.cat([rows(me, me + 1), rows(0, last - me) * 0 - 1])
    checks: dict[str, tuple[Any, Any]] = {
        "gather": (
            lambda: accelerator.gather({"a": [rows(me).T]})["a"][0],
            torch.cat([rows(index).T for index in everyone]),
        ),
        "gather of scalars": (
            lambda: accelerator.gather(rows(me)[0, 0]),
            [12 * i for i in everyone],
        ),
        "gather_object": (lambda: utils.gather_object([me, me]), sorted([*everyone] * 2)),
        "reduce by sum": (lambda: accelerator.reduce([rows(me)], "sum")[0], total),
        "reduce by mean": (lambda: accelerator.reduce(rows(me), "mean"), total / rank.world_size),
        "broadcast": (lambda: utils.broadcast({"a": rows(me)}, last)["a"], rows(last)),
        "broadcast_object_list": (lambda: utils.broadcast_object_list([me], last), [last]),
        "pad_across_processes": (
            lambda: accelerator.pad_across_processes(rows(me, me + 1), 0, -1),
            padded,
        ),
        "pad_across_processes in the last dimension": (
            lambda: accelerator.pad_across_processes(rows(me, me + 1).T, -1, -1),
            padded.T,
        ),
    }
    with Variations(rank) as variations:
        for name, (operation, expected) in checks.items():
            with variations.attempt(name):
                actual, expected = (torch.as_tensor(v).tolist() for v in (operation(), expected))
                expect_equal(f"the result on rank {me}", actual, expected)
        kinds: list[Any] = [list, torch.tensor]
        for size, kind in itertools.product([last, 2 * last + 2, 2 * last + 3], kinds):
            with variations.attempt("split_between_processes", f"a {kind.__name__} of {size}"):
                with accelerator.split_between_processes(kind(range(size))) as mine:
                    parts = from_every_rank([int(item) for item in mine])
                expect_equal("the parts", [item for part in parts for item in part], [*range(size)])
