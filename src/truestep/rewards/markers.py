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
_ANSWER_TAG = re.compile(r"<(/?)(?:answer|final_answer|solution)>|<\|(?:begin|(end))_of_box\|>", re.IGNORECASE)
# There is no tokenizer here, so special tokens are known by the ways in which tokenizers spell them.
_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c]/?[\w▁.:-]{2,60}[|\uff5c]?>|<\w{2,60}\|>"
    r"|<(?:/?s|bos|unk|mask|unused\d+|extra_id_\d+|SPECIAL_\d+|(?:start|end)_of_\w{1,20})>"
    r"|\[(?:/?INST|/?SYSTEM_PROMPT|TOOL_CALLS|ARGS|control_\d+|gMASK)\]"
)


def after_reasoning(text: str) -> str:
    """Empty if a thought never closes. One that the prompt opened shows only its end."""
    reply = _THOUGHT_CLOSES.split(text)[-1]
    return "" if _THOUGHT_OPENS.search(reply) else reply


def opened_thought(prompt: str) -> str:
    """The tag in which a prompt ends, if it opens a thought."""
    end = prompt[-40:].rstrip()
    return next((tag[0] for tag in _THOUGHT_OPENS.finditer(end) if tag.end() == len(end)), "")


def tagged_answer(reply: str) -> str | None:
    """What the last answer tag holds, if anything. A stop string may have cut off the tag's end."""
    pieces = _ANSWER_TAG.split(reply)
    for slash, end, content in zip(pieces[-3::-3], pieces[-2::-3], pieces[::-3], strict=False):
        if not slash and not end and (content := without_special_tokens(content).strip()):
            return content
    return None


def without_special_tokens(text: str) -> str:
    return _SPECIAL_TOKEN.sub("", text)


def without_markers(text: str) -> str:
    return without_special_tokens(_ANSWER_TAG.sub("", text))
