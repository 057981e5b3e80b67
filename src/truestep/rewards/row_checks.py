"""Tests every row's reference before a run. What it finds is a warning, as a reward need not apply to all rows."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from truestep.data.names import ANSWERS
from truestep.errors import UserError
from truestep.messages import shown
from truestep.records import Row
from truestep.rewards import built_in
from truestep.rewards.answers import REFERENCE_COLUMNS, verls_truth
from truestep.rewards.conventions import Reward
from truestep.rewards.numerals import decimal_mark

logger = logging.getLogger(__name__)

ANSWER_NAMES = (*ANSWERS, "final_answer", "label", "target", "reference", "gold", "expected")
_DECIMAL = re.compile(r"-?([\d ',.]+)")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_REMEDIES = {
    "gsm8k": "It leaves those rows unscored. Write each as one number, or end its solution with `#### N`",
    "gsm8k_strict": "No right answer can score there. Write each in plain digits, or use gsm8k",
    "exact_match": "It leaves those rows unscored. Fill them in",
    "by_data_source": "No right answer can score there. Write each as a number or formula; for GSM8K, in plain digits",
}
_FORMULA_REMEDY = (
    "It leaves those rows unscored. Write each as a number, a formula or \\text{words}, or put its solution's answer "
    "in \\boxed{}"
)


def check_references(rewards: Sequence[Reward], rows: Iterable[Row]) -> None:
    checks: list[_GraderCheck | _ColumnCheck] = [
        _GraderCheck(reward) for reward in rewards if reward.is_one_of(built_in.GRADERS)
    ]
    checks += [_ColumnCheck(reward, name) for reward in rewards for name in columns_taken(reward)]
    if not checks:
        return
    total, columns = 0, set[str]()
    for row in rows:
        total += 1
        columns.update(row.columns)
        for check in checks:
            check.add(row)
    for check in checks:
        for warning in check.warnings(total, columns):
            logger.warning("%s", warning)


def columns_taken(reward: Reward) -> list[str]:
    """The arguments in which a user's function may take its reference: by their names, else all that it requires."""
    if reward.is_one_of(list(built_in.BUILT_IN.values())):
        return []
    named = [name for name in (*ANSWER_NAMES, "reward_model") if name in reward.named - reward.preset]
    return named or [name for name in reward.required if name not in ("data_source", "extra_info")]


class _Tally:
    """Rows by what was found in them."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, finding: str, row: Row, text: str = "") -> None:
        self.counts[finding] += 1
        if finding not in self._first:
            self._first[finding] = f"{row.origin}, with {shown(text)}" if text else row.origin

    def share(self, finding: str, total: int) -> str:
        return f"{self.counts[finding]} of {total} rows (the first: {self._first[finding]})"


class _GraderCheck:
    def __init__(self, reward: Reward) -> None:
        self._reward, self._tally = reward, _Tally()

    def add(self, row: Row) -> None:
        try:
            texts, read = built_in.references_read(self._reward.function, row.columns)
        except UserError as error:
            raise UserError(f"{row.origin}: {error}") from None
        if not read:
            self._tally.add("unread", row, texts[0] if texts else "")
        elif (number := read[0].number) and (digits := _DECIMAL.fullmatch(number.spelling)):
            mark = "either" if _EITHER_WAY.fullmatch(digits[1]) else decimal_mark(digits[1])
            self._tally.add(mark, row, number.spelling)

    def warnings(self, total: int, columns: set[str]) -> Iterable[str]:
        if columns.isdisjoint(REFERENCE_COLUMNS):
            return  # that is an error, which the trial raises
        counts, name = self._tally.counts, self._reward.name
        if counts["unread"]:
            remedy = _REMEDIES.get(self._reward.function.__name__, _FORMULA_REMEDY)
            yield f"{name} finds no reference in {self._tally.share('unread', total)}. {remedy}."
        # Where references may be formulas, 2,5 is as often a list.
        usual = 0 if self._reward.function is built_in.gsm8k else counts["."]
        if counts["either"] and counts[","] > usual:
            yield (
                f"{name} reads 1,234 as 1234 and 1.234 as a decimal, which may be wrong in "
                f"{self._tally.share('either', total)}, as there are decimal commas in "
                f"{self._tally.share(',', total)}. Write thousands without a separator, and decimals as 1,2340."
            )


class _ColumnCheck:
    def __init__(self, reward: Reward, name: str) -> None:
        self._reward, self._name, self._tally = reward, name, _Tally()
        self._is_verls = reward.per_sample and name == "ground_truth"

    def add(self, row: Row) -> None:
        value = verls_truth(row.columns) if self._is_verls else row.columns.get(self._name)
        if value is None or (isinstance(value, str) and not value.strip()):
            self._tally.add("blank", row)

    def warnings(self, total: int, columns: set[str]) -> Iterable[str]:
        sources = {self._name, *(REFERENCE_COLUMNS if self._is_verls else ())}
        is_reference = self._name in ANSWER_NAMES or len(columns.intersection(self._reward.required)) == 1
        if self._tally.counts["blank"] and is_reference and sources & columns:
            yield (
                f"{self._reward.label} takes '{self._name}', which is blank in {self._tally.share('blank', total)}. "
                "Fill those in, or see that the function returns None for them: any number counts as a score."
            )
