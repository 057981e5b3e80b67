"""Finds the reference in a row and the final answer in a text. Models write anything, so this takes linear time."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from truestep.rewards.markers import after_reasoning, tagged_answer, without_markers
from truestep.rewards.numerals import (
    ARITHMETIC_WORDS,
    SCALE_WORDS,
    Quantity,
    first_number,
    last_number,
    only_number,
    read_number,
    with_ascii_signs,
)

REFERENCE_COLUMNS = ("answer", "solution", "reward_model")

MATH_SPAN = re.compile(r"\$\$[^$]++\$\$|(?<!\\)\$[^$]++\$(?!\d)|\\[(\[](?:[^\\]|\\[^()\[\]])++\\[)\]]")
_BOX = re.compile(r"\\(?:boxed|fbox) *+\{")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed (\d++)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_LAYOUT = re.compile(r"[\s$}]|\\[()\[\] ]|\\q?quad|\\text\{|\b\w(?:_\w)? ?=")
_CALCULATOR = re.compile(r"<<[^<>]*+>>")  # GSM8K's notes, which models learn to write
_HASHES = re.compile(r'####(?!#)[\s*:"]*+')
_ANSWER_IS = re.compile(
    r"\b(?P<supposed>(?:if|whether|say|suppose|assume)(?: that)? the )?"
    r'answer(?: is\b|(?P<colon>[*"]*+:))[\s*:"]*+(?:(?<=\n)- )?(?:about |approximately |\(?[A-E][.:)] (?=[\d$]))?',
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"\\\[.{1,1000}?\\\]|\$\$.{1,1000}?\$\$|(?:(?!\.\s|\n|####).)*+", re.DOTALL)
_ASIDE = re.compile(
    r"(?<=[\d*])(?<! \*)(?: \([\d$]| ?:(?:\D|$))| (?:and|or|-) [a-z]{2,}+ |!(?:$| [A-Z])"
    r'|["\u2600-\u27bf\U0001f300-\U0001faff]'  # or an emoji
)
_NUMBERED_ITEM = re.compile(r"\d++[.)] ++\S[^\n]{0,300}+\n\s*+\S")
_CORRECTION = re.compile(r"\b(?:wait|actually|no[,:]|(?<!no )mistake|wrong\b|correction)", re.IGNORECASE)
_CALCULATION = re.compile(r"[\w)](?: ?[-+*/\u00d7] ?| x )[$(]?\d[^=]{0,40}?(?:=| which\b)")
_ARITHMETIC = re.compile(rf"(?:{ARITHMETIC_WORDS})(?: by| than)?,? (?:\$?\d|the |which )")
_EXPLANATION = re.compile(r"\n[#*( ]*+(?:explanation|reason|solution|check|verif)", re.IGNORECASE)
_REASON = re.compile(r"\(|(?:because|since|as|when|where|for|if)\b")
# Not the word in "the answer is correct" or "a total of 5", nor a formula that was cut off at its start.
_VALUE = re.compile(
    r"\d|\\(?!boxed)[A-Za-z]|\$[^$]++\$|\\[(\[].|^\W*+(?![AaI] (?!because|since)[a-z]{2})[A-Za-z]\b", re.DOTALL
)
_IN_FORMULAS = f"and|or|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt|mod|max|min|percent|{SCALE_WORDS}"
# A word that another word or a number follows. The first group passes over what LaTeX marks as a formula or as text.
_PROSE = re.compile(
    rf"({MATH_SPAN.pattern}|\\[A-Za-z]++(?: ?\{{[^{{}}]*+\}})?)|[\u3040-\u9fff]{{2}}"
    rf"|(?<![^\s(*])(?!(?:{_IN_FORMULAS})\b)(?:[^\W\d_]{{3,}}+|(?i:no|is|it|of|to|in|at|if|so|we|as|on|by))"
    r"(?:'\w\w?)?[,:!.?*]*+\s++(?=[\w$*]|-\d|\\[(\[]|\\frac)"
)


class Answer(NamedTuple):
    text: str
    marked: bool
    """If not, `text` is prose with the answer somewhere in it."""
    remark: str = ""
    """What its sentence goes on to say."""


def ground_truth_in(reward_model: Any) -> Any:
    return reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else None


def reference_in(columns: Mapping[str, Any]) -> Any:
    candidates = columns.get("answer"), columns.get("solution"), ground_truth_in(columns.get("reward_model"))
    return next((candidate for candidate in candidates if spellings(candidate)), None)


def verls_truth(columns: Mapping[str, Any]) -> Any:
    """What a function in verl's form gets as `ground_truth`."""
    truths = ground_truth_in(columns.get("reward_model")), columns.get("ground_truth"), reference_in(columns)
    return next((truth for truth in truths if truth is not None), None)


def spellings(reference: Any) -> list[str]:
    """The accepted answers as text: none for an empty cell, and several for a list."""
    if hasattr(reference, "tolist"):
        reference = reference.tolist()
    if isinstance(reference, list | tuple):
        return [text for item in reference for text in spellings(item)]
    if isinstance(reference, float):
        number = Decimal(repr(reference))
        return [f"{number.normalize():f}"] if number.is_finite() else []
    text = "" if reference is None else str(reference).strip()
    return [text] if text else []


def final_answer(completion: str, is_number: bool = False) -> Answer:
    """After the reasoning and inside any answer tags: the last box or `####`, else what "the answer is".

    Where the answer `is_number`, a letter or a word in its place does not count, as the N of a prompt's `#### N`.
    """
    reply = after_reasoning(completion)
    tagged = tagged_answer(reply)
    text = with_ascii_signs(tagged or without_markers(reply)).strip()
    text = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", _CALCULATOR.sub("", text))
    boxes = _listed_boxes(text)
    boxed = Answer(", ".join(dict.fromkeys(box.content for box in boxes)), marked=True) if boxes else None
    for answer in (_after_hashes(text, boxes[-1].end if boxes else 0), boxed, _stated(text)):
        if answer and not (is_number and re.fullmatch(r"\W*+[A-Za-z]++\W*+", answer.text.replace("\\", "_"))):
            return answer
    return Answer(text, marked=tagged is not None and is_formula(text))


def final_number(completion: str) -> Quantity | None:
    answer = final_answer(completion, is_number=True)
    if not answer.marked:
        return last_number(answer.text)
    return read_number(answer.text) or only_number(answer.text.rpartition("=")[2])


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed{...}` that is closed and not empty."""
    return next((box.content for box in _boxes_from_last(text)), None)


def marked_number(text: str) -> Quantity | None:
    """The number after the last `####` that has one."""
    text = without_markers(text)
    lines = (line.replace("\\boxed{", "") for line in _lines_after_hashes(text, 0))
    return next(filter(None, map(first_number, lines)), None)


def is_formula(text: str) -> bool:
    return _start_of_prose(text) is None


class _Box(NamedTuple):
    start: int
    end: int
    content: str


def _boxes_from_last(text: str) -> Iterator[_Box]:
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    yield _Box(box.start(), brace.end(), content)
                break
        end = box.start()


def _listed_boxes(text: str) -> list[_Box]:
    """The last box, with those that only commas, "and" or "or" part from it."""
    listed: list[_Box] = []
    for box in _boxes_from_last(text):
        if listed and _LAYOUT.sub("", text[box.end : listed[-1].start]) not in (",", "and", "or", ",and", ",or"):
            break
        listed.append(box)
    return listed[::-1]


def _lines_after_hashes(text: str, start: int) -> Iterator[str]:
    """From the last, and without Markdown's numbered headings."""
    for hashes in reversed(list(_HASHES.finditer(text, start))):
        if not _NUMBERED_ITEM.match(text, hashes.end()):
            yield _sentence(text, hashes.end())


def _after_hashes(text: str, start: int) -> Answer | None:
    """Headings start with `####` too, so anything but a number must be a formula that ends the text."""
    for place, line in enumerate(_lines_after_hashes(text, start)):
        ends_text = place == 0 and text.removesuffix(".").endswith(line.removesuffix("."))
        if first_number(line) or (ends_text and is_formula(line) and _VALUE.search(line)):
            return _leading(line)
    return None


def _stated(text: str) -> Answer | None:
    end = len(text)
    for phrase in reversed(list(_ANSWER_IS.finditer(text))):
        sentence = _sentence(text, phrase.end(), end)
        stop = phrase.end() + len(sentence)
        working, end = _EXPLANATION.split(text[stop:end])[0], phrase.start()
        answer = _leading(sentence)
        if phrase["supposed"]:
            continue
        starts_list = ":" in phrase[0] and sentence == "1" and _NUMBERED_ITEM.match(text, phrase.end())
        if starts_list or _is_working(answer, working, after_colon=bool(phrase["colon"])):
            return Answer(sentence + working, marked=False)
        if _VALUE.search(answer.text) and _VALUE.search(sentence):
            correction = "".join(_CORRECTION.split(answer.remark + text[stop:], maxsplit=1)[1:])
            return Answer(correction, marked=False) if re.search(r"\d", correction) else answer
    return None


def _is_working(answer: Answer, rest: str, after_colon: bool) -> bool:
    """As "5 times 4" is, a calculation that more numbers follow, and a whole reply that starts with "Answer:"."""
    if _REASON.match(answer.remark.lstrip()) or not re.search(r"\d", answer.remark + rest):
        return False
    if _ARITHMETIC.match(answer.remark) or _CALCULATION.search(f"{answer.text} {answer.remark}"):
        return True
    is_reply = after_colon and (answer.remark[:1].isalpha() or "=" in answer.text)
    return is_reply and re.search(r"\d", answer.remark + rest.partition("\n\n")[0]) is not None


def _sentence(text: str, start: int, end: int | None = None) -> str:
    sentence = _SENTENCE.match(text, start, end or len(text))
    return sentence[0].rstrip() if sentence else ""


def _leading(sentence: str) -> Answer:
    """Cut where words or an aside begin."""
    aside = _ASIDE.search(sentence)
    cuts = [cut for cut in (_start_of_prose(sentence), aside.start() if aside else None) if cut is not None]
    cut = min(cuts, default=len(sentence))
    return Answer(sentence[:cut].rstrip(" ,;("), True, sentence[cut:])


def _start_of_prose(text: str) -> int | None:
    return next((word.start() for word in _PROSE.finditer(text) if not word[1]), None)
