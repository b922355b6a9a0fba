"""What a trainer says once about its options: those that it ignores or has read anew, and doubtful combinations."""

from typing import Any

from .trl_options import NEEDLESS, OLDER_NEEDLESS, colocation_options, names_set
from .validation import AdjustedBatchSize

_BY_TOKEN = ("bnpo", "dr_grpo", "dapo", "cispo")


def notices(config: Any) -> list[str]:
    """Return the sentences to log for a validated `GRPOConfig`."""
    found = []
    idle = [] if config.is_colocated() else colocation_options(config)
    if needless := names_set(NEEDLESS | OLDER_NEEDLESS, vars(config)) + idle:
        names = ", ".join(f"`{name}`" for name in needless)
        found.append(f"These options are needless here, and change nothing: {names}.")
    if isinstance(size := config.per_device_train_batch_size, AdjustedBatchSize):
        in_a_step = config.global_batch_size() * config.gradient_accumulation_steps
        found.append(
            f"A step of {in_a_step // size * size.given} completions has no whole groups of {config.num_generations}. "
            f"So `per_device_train_batch_size` is {size} and not {size.given}, and a step has {in_a_step} completions."
        )
    if config.warmup_ratio and config.warmup_steps:
        found.append("`warmup_steps` overrides `warmup_ratio`, as it did in transformers 4.")
    elif config.warmup_ratio:
        found.append(f"`warmup_ratio` is an older spelling. The first {config.warmup_ratio:.1%} of the steps warm up.")
    if config.max_prompt_length:
        found.append(
            f"`max_prompt_length` keeps the last {config.max_prompt_length} tokens of a longer prompt, as it did in "
            "earlier releases of TRL. That can cut off a system message."
        )
    if config.metric_for_best_model in ("loss", "eval_loss") and config.keeps_best_checkpoint():
        found.append(
            "The best checkpoint is chosen by the evaluation loss, which in GRPO says nothing of quality. "
            "Set `metric_for_best_model='reward'`."
        )
    return found + _about_the_loss(config.loss_type, config.importance_sampling_level)


def _about_the_loss(loss_type: str, level: str) -> list[str]:
    if level == "sequence" and loss_type in _BY_TOKEN:
        return [
            f"This is not GSPO: the {loss_type} loss sums over tokens, so a long completion weighs more. "
            "For GSPO, set `loss_type='grpo'`."
        ]
    if (loss_type, level) == ("luspo", "token"):
        return ["LUSPO's paper takes one ratio for each completion. Set `importance_sampling_level='sequence'`."]
    if (loss_type, level) == ("vespo", "sequence"):
        return ["The vespo loss weighs whole completions itself, so `importance_sampling_level` changes nothing."]
    return []
