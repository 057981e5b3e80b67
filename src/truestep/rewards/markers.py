"""The tags and special tokens with which models set their reasoning and their answer apart."""

import re

_THOUGHT = "(?:seed:)?(?:think|thinking|thought|reasoning)"
_THOUGHT_OPENS = re.compile(
    rf"<{_THOUGHT}>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING)\|>"
    r"|<\|channel\|>(?:analysis|commentary)|<\|channel>thought",
    re.IGNORECASE,
)
_THOUGHT_CLOSES = re.compile(
    rf"</{_THOUGHT}>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING)\|>"
    r"|<\|channel\|>final(?:[^<]{0,20}(?:<\|constrain\|>[^<]{0,20})?<\|message\|>)?|<channel\|>",
    re.IGNORECASE,
)
# Some prompts ask for the working in <solution>, so that holds the answer only at the end.
_ANSWER_OPENS = re.compile(r"<(?:final_)?answer>|<\|begin_of_box\|>|<solution>(?=[^<]*+</solution>\s*+$)", re.I)
_ANSWER_TAG = re.compile(r"</?(?:answer|final_answer|solution)>|<\|(?:begin|end)_of_box\|>", re.IGNORECASE)
# There is no tokenizer here, so special tokens are known by the ways in which tokenizers spell them.
_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c]/?[\w▁.:-]{2,60}[|\uff5c]?>|<\w{2,60}\|>"
    r"|<(?:/?s|bos|unk|mask|unused\d+|extra_id_\d+|SPECIAL_\d+|(?:start|end)_of_\w{1,20})>"
    r"|\[(?:/?INST|/?SYSTEM_PROMPT|TOOL_CALLS|ARGS|control_\d+|gMASK)\]"
)


def after_reasoning(text: str) -> str:
    """The last text outside a thought, and none if one never closes. One that the prompt opened shows only its end."""
    pieces = _THOUGHT_CLOSES.split(text)
    if _THOUGHT_OPENS.search(pieces[-1]):
        return ""
    if len(pieces) > 1 and not _THOUGHT_OPENS.search(pieces[0]):
        del pieces[0]
    outside = (_THOUGHT_OPENS.split(piece)[0] for piece in reversed(pieces))
    return next((piece for piece in outside if without_special_tokens(piece).strip()), "")


def opened_thought(prompt: str) -> str:
    """The tag in which a prompt ends, if it opens a thought."""
    end = prompt[-40:].rstrip()
    return next((tag[0] for tag in _THOUGHT_OPENS.finditer(end) if tag.end() == len(end)), "")


def tagged_answer(reply: str) -> str | None:
    """What the last answer tag holds, if anything. A stop string may have cut off the tag's end."""
    contents = (_ANSWER_TAG.split(piece)[0] for piece in _ANSWER_OPENS.split(reply)[:0:-1])
    return next(filter(None, (without_special_tokens(content).strip() for content in contents)), None)


def without_special_tokens(text: str) -> str:
    return _SPECIAL_TOKEN.sub("", text)


def without_markers(text: str) -> str:
    return without_special_tokens(_ANSWER_TAG.sub("", text))
