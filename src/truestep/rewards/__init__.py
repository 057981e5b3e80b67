"""The built-in rewards, in TRL's form: `gsm8k(completions=[...], answer=[...])` returns one score per completion."""

from truestep.rewards.built_in import (
    boxed_format,
    by_data_source,
    exact_match,
    geo3k,
    gsm8k,
    gsm8k_format,
    gsm8k_strict,
    math,
    regex_format,
    think_format,
)

__all__ = [
    "boxed_format",
    "by_data_source",
    "exact_match",
    "geo3k",
    "gsm8k",
    "gsm8k_format",
    "gsm8k_strict",
    "math",
    "regex_format",
    "think_format",
]
