"""The trainers' losses that are known to keep their gradient when a batch is split, and how to split them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_BY_ROW = {"input_ids", "attention_mask", "labels", "shift_labels", "position_ids", "token_type_ids"}
_BY_ROW |= {"completion_mask", "assistant_masks", "ref_chosen_logps", "ref_rejected_logps"}
_LOSS_METHODS = "compute_loss", "_compute_loss", "training_step", "prediction_step"
_KNOWN = {"transformers.trainer.Trainer", "trl.trainer.sft_trainer.SFTTrainer", "trl.trainer.dpo_trainer.DPOTrainer"}
# Each of these DPO losses is a mean over pairs. "aot" sorts the batch, and "sft" is a mean over its tokens.
_PAIRWISE = {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"}
_PAIRWISE |= {"apo_zero", "apo_down", "discopop", "udpo"}


class Part(NamedTuple):
    """A micro-batch, with how much of the batch it is.

    Attributes:
        weight: The tokens or pairs that its loss is a mean of.
        metric_weights: The same for those of TRL's metrics that are means of something else.
    """

    inputs: dict[str, Any]
    weight: float
    metric_weights: dict[str, float]


def splittable_rows(trainer: Any, inputs: Any, training: bool, ours: type) -> int | str:
    """Return a batch's rows or pairs if it may be split, or else why not. The class `ours` only passes calls on."""
    owners = [cls for cls in type(trainer).__mro__ if cls is not ours and vars(cls).keys() & _LOSS_METHODS]
    if stranger := next((cls for cls in owners if f"{cls.__module__}.{cls.__name__}" not in _KNOWN), None):
        return f"{stranger.__name__} has a loss of its own"
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return "`compute_loss_func` or label smoothing is in use"
    base = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    if owners[0].__name__ == "Trainer" and not _has_token_mean_loss(base):
        return f"the loss of {type(base).__name__} is not known"
    if getattr(trainer, "aux_loss_enabled", False) or getattr(
        base.config.get_text_config(), "output_router_logits", False
    ):
        return "the experts' balancing loss depends on the batch"
    if training and (obstacle := _randomness(base) or (trainer.args.neftune_noise_alpha and "NEFTune")):
        return f"{obstacle} depends on the batch"
    if not isinstance(inputs, Mapping) or "input_ids" not in inputs or (others := inputs.keys() - _BY_ROW):
        return (
            f"it has {', '.join(sorted(others))}"
            if isinstance(inputs, Mapping) and "input_ids" in inputs
            else "it is not text"
        )
    if is_paired(trainer):
        mixed = set(trainer.loss_types) - _PAIRWISE
        return f"the {min(mixed)} loss depends on the batch" if mixed else len(inputs["input_ids"]) // 2
    return len(inputs["input_ids"]) if inputs.keys() & {"labels", "shift_labels"} else "it has no labels"


def is_paired(trainer: Any) -> bool:
    return any(cls.__name__ == "DPOTrainer" for cls in type(trainer).__mro__)


def split(inputs: Mapping[str, Tensor], size: int, paired: bool) -> list[Part]:
    """Cut a batch into parts of `size` rows. A paired one has its chosen rows first, and then the rejected ones."""
    count, parts = len(inputs["input_ids"]) // (2 if paired else 1), []
    for start in range(0, count, size):
        rows = slice(start, start + size)
        part = {
            name: torch.cat([half[rows] for half in value.chunk(2)]) if len(value) > count else value[rows]
            for name, value in inputs.items()
        }
        if paired:
            chosen, rejected = (float(half.sum()) for half in part["completion_mask"][:, 1:].chunk(2))
            by_token = {"entropy": chosen + rejected, "logits/rejected": rejected}
            by_token |= {"logits/chosen": chosen, "mean_token_accuracy": chosen}
            parts.append(Part(part, len(part["input_ids"]) // 2, by_token))
        else:
            labels = part["shift_labels"] if "shift_labels" in part else part["labels"][:, 1:]
            parts.append(Part(part, float(labels.ne(-100).sum()), {}))
    # A mean over no tokens is not a number.
    return [part for part in parts if part.weight] or [Part(dict(inputs), 1, {})]


def _has_token_mean_loss(model: Any) -> bool:
    """Tell whether a model is one of transformers' own causal language models."""
    is_stock = type(model).__module__.startswith("transformers.models.")
    return is_stock and type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))


def _randomness(model: nn.Module) -> str | None:
    """Name what makes a row's loss depend on its place in the batch, if anything does."""
    for module in model.modules():
        if "BatchNorm" in type(module).__name__:
            return "BatchNorm"
        rates = (value for name, value in vars(module).items() if name == "p" or "drop" in name or "jitter" in name)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return "dropout"
    return None
