"""Refuses a subclass that overrides a part of TRL's trainer which truestep never calls."""

from truestep.errors import UserError

_NEVER_CALLED = """
    compute_loss _compute_loss compute_liger_loss prediction_step evaluation_loop get_eval_dataloader _prepare_inputs
    _generate _generate_single_turn _generate_and_score_completions _tokenize_prompts _tool_call_loop
    _get_tool_suffix_ids _calculate_rewards _get_per_token_logps _get_per_token_logps_and_entropies
    _get_last_hidden_state get_high_entropy_mask get_off_policy_mask get_gamma_weights _move_model_to_vllm
    _get_train_sampler _get_eval_sampler _set_signature_columns_if_needed _log_metric _log_completion_extra
"""
_MEAN_SOMETHING_ELSE = "training_step get_train_dataloader"


def check_overrides(subclass: type, base: type) -> None:
    added = {name for parent in subclass.__mro__ if parent not in base.__mro__ for name in vars(parent)}
    if names := sorted(added.intersection([*_NEVER_CALLED.split(), *_MEAN_SOMETHING_ELSE.split()])):
        raise UserError(
            f"{subclass.__name__} overrides {', '.join(names)}, which truestep does not call as TRL does. Use a "
            "callback, or `truestep.build` for a loss or a loop of your own."
        )
