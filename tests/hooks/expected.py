"""What each variant of job.py must come to, on gloo and on NCCL alike."""

import re

CULPRIT = 1
#: By a word of the variant: the cause, and a part of the message.
FAULTS = {
    "nan_batch": ("numerical", "NaN at step 3 on rank 1, born in the batch .* module first$"),
    "nan_module": ("numerical", "NaN at step 3 on rank 1, born in the output of module blocks.0$"),
    "nan_backward": (
        "numerical",
        "step 3 on rank 1, born in the backward pass of module blocks.0$",
    ),
    "lr": ("replica-drift", "at step 3, rank 1 has a learning rate of 0.02, against 0.01"),
    "nudge": ("replica-drift", "drifted apart at step 3: rank 1 differs from ranks 0, 2"),
}
WARNINGS = {
    "late": r"rank 1 is a straggler",
    "forgotten": r"never moved: 2 trainable parameters \(head.weight, head.bias\)",
    "thawed": r"1 frozen parameter \(first.bias\)",
    "same": r"ranks 0-1 see the same batches",
}
KINDS = ("ddp", "fsdp", "zero1", "zero2", "zero3")
PLANTED = [
    *(each.format(kind) for kind in KINDS for each in ("{},nan_batch", "3:{},lr", "{},late")),
    *(f"{kind},{word}" for kind in ("ddp", "fsdp") for word in ("nan_module", "nan_backward")),
    "ddp,fp16,nan_batch",
    "zero2,fp16,nan_batch",
    "ddp,accumulate,nan_batch",
    "ddp,late,backward",
    "3:by_hand,nudge",
    "fsdp,same",
    "zero2,same",
]
FEATURES = ("dropout,accumulate,evaluate,frozen", "fp16")
HEALTHY = [
    *(f"{kind},{words}" for kind in KINDS for words in (*FEATURES, "timed")),
    *(f"ddp,{words}" for words in ("compile", "compile,fullgraph", "bf16", "checkpoint", "two")),
    "fsdp,compile",
    "fsdp,checkpoint",
    "tp,dropout",
    "tp,timed",
    "by_hand",
    "zero0",
    "zero0,fp16",
    "fsdp,saved",
    "zero3,five",
]
DIVERGING = (*KINDS, "ddp,bf16", "ddp,dropout,unseeded")


def check(variants, variant):
    attempt, words = variants.attempt(variant), variant.rpartition(":")[2].split(",")
    faults = [FAULTS[word] for word in words if word in FAULTS]
    assert attempt.status == ("failed" if faults else "passed"), attempt.message
    for cause, message in faults:
        assert (attempt.cause, attempt.culprits) == (cause, [CULPRIT]), attempt.message
        assert re.search(message, attempt.message)
    expected = [pattern for word, pattern in WARNINGS.items() if word in words]
    assert len(attempt.warnings) == len(expected), attempt.warnings
    assert all(map(re.search, expected, attempt.warnings)), attempt.warnings
    late = [rank for rank in attempt.rank_results if rank.straggler]
    assert [rank.rank for rank in late] == [CULPRIT] * ("late" in words)
    for rank in late:
        assert rank.delay > 0.01
    if late and "backward" not in words:
        assert "outside the model" in attempt.warnings[0]
    steps = len(re.findall(r"^step \d+ loss", variants.log(variant), re.MULTILINE))
    assert (steps == 5) == ("five" in words)
    assert {len(m.samples) for m in attempt.metrics if m.name == "step"} == {steps}


def check_layer_that_is_off(variants, path, healthy):
    result = variants.compare(path, healthy, f"{healthy},off")
    (found,) = result.to_json()["divergences"]
    place = found["step"], found["module"], found["tensor"], found["rank"]
    assert place == (3, "blocks.1.up", "output", 0)
    assert result.exit_status == 1
