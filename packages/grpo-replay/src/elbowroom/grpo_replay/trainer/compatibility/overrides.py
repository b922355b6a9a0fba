"""Refusing a subclass that overrides one of TRL's methods, which this trainer would never call."""

from collections.abc import Iterable

from ...errors import InputError

_GENERAL = "To act during a run, use a callback."
_CALLED_BY_SCRIPTS = {"predict", "hyperparameter_search"}  # No trainer calls these itself.
_ADVICE = {
    name: advice
    for names, advice in {
        "compute_loss _compute_loss training_step prediction_step _get_per_token_logps_and_entropies "
        "get_high_entropy_mask get_off_policy_mask get_gamma_weights": (
            "Choose the loss with `loss_type` and its options, or write a loop around `policy_loss`."
        ),
        "create_optimizer create_scheduler create_optimizer_and_scheduler get_decay_parameter_names": (
            "Pass `optimizers=(optimizer, schedule)`."
        ),
        "get_train_dataloader get_eval_dataloader _get_train_sampler _get_eval_sampler": (
            "Put the data set in the order that you want, and set `shuffle_dataset=False`."
        ),
        "_generate _generate_single_turn _generate_and_score_completions _prepare_inputs _tokenize_prompts "
        "_tool_call_loop _get_tool_suffix_ids": "Pass `rollout_func`, `tools` or `environment_factory`.",
        "_calculate_rewards _log_metric _log_completion_extra": "Do that in a reward function.",
    }.items()
    for name in names.split()
}


def refuse_overrides(subclass: type, base: type) -> None:
    """Raise an `InputError` if `subclass`, or a class that it mixes in, has methods that only TRL would call."""
    if added := [owner for owner in subclass.__mro__ if not owner.__module__.startswith(("elbowroom.", "builtins"))]:
        names = (name for owner in added for name in vars(owner) if callable(getattr(owner, name, None)))
        refuse_methods(subclass, (name for name in names if not hasattr(base, name)))


def refuse_methods(owner: type, names: Iterable[str]) -> None:
    """Raise an `InputError` that names each of these methods that TRL's or transformers' trainer would call."""
    from transformers import Trainer

    unused = sorted(
        {name for name in set(names) - _CALLED_BY_SCRIPTS if name in _ADVICE or callable(getattr(Trainer, name, None))}
    )
    if unused:
        lines = (f"`{name}`: {_ADVICE.get(name, _GENERAL)}" for name in unused)
        raise InputError("\n- ".join([f"{owner.__name__} overrides what elbowroom's trainer never calls:", *lines]))
