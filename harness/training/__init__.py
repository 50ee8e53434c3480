"""For suites: model presets, the single-process reference, and comparisons with it."""

from harness.training.awkward import QUIRK_MIXES, QUIRKS, AwkwardTraining
from harness.training.compare import Comparison, check_close, check_equal, relative_error
from harness.training.deepspeed_engine import (
    DeepSpeedTrainer,
    build_partitioned,
    save_engine,
    start_deepspeed,
    zero_config,
)
from harness.training.features import require_fsdp2, require_torch
from harness.training.files import share_files
from harness.training.float8 import check_fp8_ran
from harness.training.fsdp1 import Fsdp1Trainer
from harness.training.full_state import restart_whole
from harness.training.job import Training
from harness.training.layouts import checkpoint_blocks, compiling, shard_blocks, split_blocks
from harness.training.model import Transformer
from harness.training.optimizers import OPTIMIZERS
from harness.training.precision import PRECISIONS, Precision
from harness.training.presets import PRESETS, Preset
from harness.training.trainer import Batch, Loss, NamedTensors, Section, Trainer, whole

__all__ = [
    "OPTIMIZERS",
    "PRECISIONS",
    "PRESETS",
    "QUIRKS",
    "QUIRK_MIXES",
    "AwkwardTraining",
    "Batch",
    "Comparison",
    "DeepSpeedTrainer",
    "Fsdp1Trainer",
    "Loss",
    "NamedTensors",
    "Precision",
    "Preset",
    "Section",
    "Trainer",
    "Training",
    "Transformer",
    "build_partitioned",
    "check_close",
    "check_equal",
    "check_fp8_ran",
    "checkpoint_blocks",
    "compiling",
    "relative_error",
    "require_fsdp2",
    "require_torch",
    "restart_whole",
    "save_engine",
    "shard_blocks",
    "share_files",
    "split_blocks",
    "start_deepspeed",
    "whole",
    "zero_config",
]
