"""The built-in rewards. Each returns None for a row whose reference is empty or unreadable: it does not apply."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from truestep.errors import UserError
from truestep.rewards import symbolic
from truestep.rewards.answers import (
    REFERENCE_COLUMNS,
    Answer,
    final_answer,
    final_number,
    ground_truth_in,
    last_box,
    marked_number,
    reference_in,
    spellings,
)
from truestep.rewards.markers import after_reasoning, without_markers, without_special_tokens
from truestep.rewards.numerals import read_number
from truestep.rewards.references import Reference, read_reference

Completions = Sequence[str | Sequence[dict[str, Any]]]
Rule = Callable[[str, str], float | None]
"""Scores a completion's text against one reference."""
Reader = Callable[[str], Reference | None]
"""What a rule makes of a reference."""

_VERL_TAIL = 300  # the characters, at a completion's end, in which verl looks for the answer


def gsm8k(completions: Completions, **columns: Any) -> list[float | None]:
    """1 if the final number (after `####`, else in a box, else the last one) has the reference's value."""
    return _grade(_same_number, completions, columns)


def gsm8k_strict(completions: Completions, **columns: Any) -> list[float | None]:
    """verl's rule: 1 if the last `#### N` spells the reference exactly, commas aside."""
    return _grade(_same_marked_digits, completions, columns)


def math(completions: Completions, **columns: Any) -> list[float | None]:
    """1 if math-verify finds the final answer equivalent to the reference."""
    return _grade(_equivalent, completions, columns)


def exact_match(completions: Completions, **columns: Any) -> list[float | None]:
    """1 if the completion is the reference, apart from white space around it."""
    return _grade(lambda text, reference: float(text.strip() == reference), completions, columns)


def geo3k(completions: Completions, **columns: Any) -> list[float | None]:
    """0.9 if the last box is equivalent to the reference, plus 0.1 for `<think>...</think>` and then a box."""
    return _grade(_geometry, completions, columns)


def by_data_source(completions: Completions, data_source: Sequence[str], **columns: Any) -> list[float | None]:
    """Scores each row by the rule that verl has for its `data_source`."""
    rows = _rows(columns, len(completions))
    return [
        _best(rule_for(source), text, spellings(ground_truth_in(row.get("reward_model"))) or reference_in(row))
        for source, text, row in zip(data_source, _texts(completions), rows, strict=True)
    ]


def think_format(completions: Completions, **columns: Any) -> list[float]:
    """1 if the completion starts with its only `<think>`, and closes it once."""
    return [
        float(text.lstrip().startswith("<think>") and text.count("<think>") == text.count("</think>") == 1)
        for text in _texts(completions)
    ]


def boxed_format(completions: Completions, **columns: Any) -> list[float]:
    """1 if the completion has a `\\boxed{...}` with something in it."""
    return [float(last_box(text) is not None) for text in _texts(completions)]


def gsm8k_format(completions: Completions, **columns: Any) -> list[float]:
    """1 if the completion has `####` and then a number."""
    return [float(marked_number(text) is not None) for text in _texts(completions)]


def regex_format(completions: Completions, pattern: str, **columns: Any) -> list[float]:
    """1 if `pattern` is found in the completion. `.` matches line ends too."""
    try:
        expression = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UserError(
            f"regex_format: {pattern!r} is not a regular expression ({error}). Correct `pattern`."
        ) from None
    return [float(expression.search(text) is not None) for text in _texts(completions)]


GRADERS: tuple[Callable[..., Any], ...] = (gsm8k, gsm8k_strict, math, exact_match, geo3k, by_data_source)
FORMATS: tuple[Callable[..., Any], ...] = (think_format, boxed_format, gsm8k_format, regex_format)
BUILT_IN = {function.__name__: function for function in GRADERS + FORMATS}


def _numeric_reference(text: str) -> Reference | None:
    reference = read_reference(text)
    return reference if reference and reference.number else None


def _same_number(text: str, reference: str) -> float | None:
    expected = read_reference(reference)
    if expected is None or expected.number is None:
        return None
    given = final_number(text)
    return float(given is not None and given.equals(expected.number))


def _marked_digits(reference: str) -> str:
    return reference.rpartition("####")[2].strip().replace(",", "")


def _strict_reference(text: str) -> Reference | None:
    """None if no completion can match it, or only a wrong one: without its comma, 2,5 is 25."""
    reference, digits = read_reference(text), _marked_digits(text)
    spelled = read_number(digits) if re.fullmatch(r"-?[0-9.]+", digits) else None
    return reference if spelled and reference and reference.number and spelled.equals(reference.number) else None


def _same_marked_digits(text: str, reference: str) -> float:
    marked = re.findall(r"#### (-?[0-9.,]+)", without_special_tokens(text)[-_VERL_TAIL:])
    return float(bool(marked) and marked[-1].replace(",", "") == _marked_digits(reference))


def _credit(answer: Answer, reference: str) -> float | None:
    expected = read_reference(reference)
    return None if expected is None else float(symbolic.is_equivalent(answer, expected.formula))


def _equivalent(text: str, reference: str) -> float | None:
    return _credit(final_answer(text, is_number=_numeric_reference(reference) is not None), reference)


def _equivalent_box(text: str, reference: str) -> float | None:
    return _credit(Answer(last_box(without_special_tokens(text)) or "", marked=True), reference)


def _geometry(text: str, reference: str) -> float | None:
    text = without_special_tokens(text)
    accuracy = _equivalent_box(text, reference)
    after_thought = text.partition("</think>")[2]
    well_formed = text.startswith("<think>") and "}" in after_thought.partition("\\boxed{")[2]
    return None if accuracy is None else 0.9 * accuracy + 0.1 * well_formed


def _signed_answer_line(text: str, reference: str) -> float | None:
    lines = re.findall(r"answer\s*:\s*(.+)", without_special_tokens(text)[-_VERL_TAIL:], re.IGNORECASE)
    answer = lines[-1].replace("$", "").strip(" *.") if lines else ""
    accuracy = _credit(Answer(last_box(answer) or answer, marked=True), reference)
    return None if accuracy is None else 2 * accuracy - 1


_NUMINA = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
_RULES: dict[str, Rule] = {
    "openai/gsm8k": _same_marked_digits,
    "hiyouga/geometry3k": _geometry,
    **dict.fromkeys(
        ["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"], _equivalent_box
    ),
    **dict.fromkeys(["math_dapo", "math", "math_dapo_reasoning", "aime*"], _signed_answer_line),
    **{f"numina_{part}": _equivalent for part in _NUMINA},
}


def rule_for(data_source: Any) -> Rule:
    name = "aime*" if str(data_source).startswith("aime") else str(data_source)
    if name not in _RULES:
        raise UserError(
            f"by_data_source has no rule for the data_source {data_source!r}. It knows {', '.join(_RULES)}. "
            "For other data, name another built-in reward or your own function as file.py:name."
        )
    return _RULES[name]


def references_read(grader: Callable[..., Any], row: Mapping[str, Any]) -> tuple[list[str], list[Reference]]:
    """A row's references, and those that one of `GRADERS` can read."""
    if grader is by_data_source:
        texts = spellings(ground_truth_in(row.get("reward_model"))) or spellings(reference_in(row))
        is_strict = rule_for(row.get("data_source")) is _same_marked_digits
        read: Reader = _strict_reference if is_strict else read_reference
    else:
        texts, read = spellings(reference_in(row)), _READERS[grader]
    return texts, [reference for reference in map(read, texts) if reference]


_READERS: dict[Callable[..., Any], Reader] = {
    gsm8k: _numeric_reference,
    gsm8k_strict: _strict_reference,
    math: read_reference,
    geo3k: read_reference,
    exact_match: lambda text: Reference(text, None),
}


def _grade(rule: Rule, completions: Completions, columns: dict[str, Any]) -> list[float | None]:
    rows = _rows(columns, len(completions))
    if rule not in (_same_number, _same_marked_digits, _equivalent, _geometry):
        rule = partial(_whole_or_reply, rule)
    return [_best(rule, text, reference_in(row)) for text, row in zip(_texts(completions), rows, strict=True)]


def _whole_or_reply(rule: Rule, text: str, reference: str) -> float | None:
    """For a rule that knows no markers. The reference may have some itself."""
    views = text, without_special_tokens(text), without_markers(after_reasoning(text))
    return max(rule(view, reference) or 0.0 for view in views)


def _best(rule: Rule, text: str, reference: Any) -> float | None:
    scores = (rule(text, spelling) for spelling in spellings(reference))
    return max((score for score in scores if score is not None), default=None)


def _rows(columns: dict[str, Any], count: int) -> list[dict[str, Any]]:
    given = {name: columns[name] for name in REFERENCE_COLUMNS if columns.get(name) is not None}
    if not given:
        raise UserError("This reward needs references. Pass them as answer=[...], one for each completion.")
    for name, values in given.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count:
            raise UserError(f"`{name}` must be a list with one entry for each of the {count} completions.")
    return [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]


def _texts(completions: Completions) -> list[str]:
    if isinstance(completions, str):
        raise UserError("`completions` must be a list. Put a single completion in brackets.")
    return [each if isinstance(each, str) else _content(each[-1]) for each in completions]


def _content(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
