"""Reads a turn's text as a thought, words and calls, in each of the ways in which models write them."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from keyword import iskeyword
from typing import Any

from truestep.data.control_tokens import any_of
from truestep.data.messages import json_or_text

Function = dict[str, Any]  # {"name": ..., "arguments": {...}}
Parameters = Mapping[str, Mapping[str, Any]]  # by tool, the schema of each argument


@dataclass(frozen=True)
class Said:
    content: str
    thought: str | None = None
    calls: list[Function] = field(default_factory=list)
    problem: str = ""  # why its call is malformed; it then has none


Reader = Callable[[str, Parameters], Said]
"""Raises `ValueError` for a malformed call."""

_THOUGHT = re.compile(r"\s*(?:<think>|<\|channel>thought)(.*?)(?:</think>|<channel\|>|\Z)", re.DOTALL)
_TAG = r"(?:</?(?:tool_call|function_calls)>|<\|(?:python_tag|tool_call_(?:start|end))\|>|\[TOOL_CALLS\])"
_WRAPPING = rf"^[ \t]*```\w*[ \t]*$|{_TAG}"
_STRING = r"""(?s:"{3}.*?"{3}|'{3}.*?'{3}|"(?:\\.|[^"\\])*")|'(?:\\.|[^'\\\n])*'"""
_HARMONY_MESSAGE = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|end\|>|<\|call\|>|\Z)", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}
_DEEPEST = 64  # levels in a call's arguments


def read(text: str, reader: Reader, tools: Parameters) -> Said:
    """A call inside a thought is none."""
    thought = _THOUGHT.match(text)
    words = text[thought.end() :] if thought else text
    try:
        said = reader(words, tools)
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        said = Said(words, problem=str(error) or "it is nested too deeply")
    return replace(said, thought=thought[1]) if thought else said


def checked(call: Any) -> Function:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        raise ValueError("it has no name")
    arguments = json_or_text(call.get("arguments", call.get("parameters")))
    if not isinstance(arguments := {} if arguments is None else arguments, dict):
        raise ValueError("its arguments are not an object")
    if _depth(arguments := json.loads(json.dumps(arguments, default=str))) > _DEEPEST:
        raise ValueError("it is nested too deeply")
    return {"name": call["name"], "arguments": arguments}


def words_only(text: str, tools: Parameters) -> Said:
    return Said(text)


def tagged(text: str, tools: Parameters) -> Said:
    """Qwen's, GLM's and Gemma 4's, which differ in what stands between the tags."""
    content, *rest = re.split(r"<\|?tool_call>", text)
    calls = []
    for piece in rest:
        body, *after = re.split(r"</tool_call>|<tool_call\|>", piece, maxsplit=1)
        if not after:
            raise ValueError("it is not closed")
        calls.append(checked(_between_tags(body.strip(), tools)))
        content += after[0]
    return Said(content.strip() if calls else content, calls=calls)


def harmony(text: str, tools: Parameters) -> Said:
    """gpt-oss's. The recipient stands before or after the channel."""
    thoughts: list[str] = []
    words: list[str] = []
    calls = []
    for header, body in _HARMONY_MESSAGE.findall(text) if "<|message|>" in text else [("final", text)]:
        if recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            try:
                calls.append(checked({"name": recipient[1], "arguments": json.loads(body or "{}")}))
            except ValueError as error:
                return Said(body, "\n".join(thoughts) or None, problem=str(error))
        else:
            (words if "final" in header else thoughts).append(body)
    if calls:  # its template refuses words beside a call and a thought
        thoughts, words = [*thoughts, *words], []
    return Said("".join(words), "\n".join(thoughts) or None, calls)


def bare_json(text: str, tools: Parameters) -> Said:
    """Llama's, Mistral's and ours. An answer in JSON may have a name too, so that alone makes no call."""
    words, calls = _split_at(r"""(?:\[\s*)?\{\s*["'](?:name|type|arguments|parameters)["']""", text)
    values = list(_json_values(calls))
    if not any(
        isinstance(v, dict) and ({"arguments", "parameters"} & set(v) or str(v.get("name")) in tools) for v in values
    ):
        return Said(text)
    return Said(words, calls=list(map(checked, values)))


def python(text: str, tools: Parameters) -> Said:
    """Lines that begin with a tool's name and a bracket, or a whole turn that is nothing but calls."""
    words, calls = _split_at(rf"\[?(?:{any_of(tools)})\(", text)
    if calls:
        return Said(words, calls=_python_calls(calls, tools))
    if re.fullmatch(r"\s*\[?\w+\(.*\)\]?\s*", text):
        try:
            return Said("", calls=_python_calls(text.strip(), tools))
        except ValueError:
            pass
    return Said(text)


def python_or_json(text: str, tools: Parameters) -> Said:
    return said if (said := python(text, tools)).calls else bare_json(text, tools)


NATIVE_READERS: list[Reader] = [tagged, harmony, bare_json, python]


def _split_at(opening: str, text: str) -> tuple[str, str]:
    """Where a line, or a tag's content, first opens so. Fences and tags go, unless they stand in an argument."""
    if not (start := re.search(rf"(?:^|{_TAG})[ \t]*(?={opening})", text, re.MULTILINE)):
        return text, ""
    words = re.sub(_WRAPPING, "", text[: start.start()], flags=re.MULTILINE)
    calls = re.sub(f"({_STRING})|{_WRAPPING}", lambda found: found[1] or "\n", text[start.end() :], flags=re.MULTILINE)
    return words.strip(), calls.strip()


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


def _between_tags(body: str, tools: Parameters) -> Any:
    if function := re.match(r"<function=([^>\s]+)>", body):
        return _typed(function[1], re.findall(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL), tools)
    if function := re.fullmatch(r"call:([^\s{]+)(\{.*)", body, re.DOTALL):
        pieces = enumerate(function[2].split('<|"|>'))
        quoted = (json.dumps(piece) if n % 2 else re.sub(r"([\w-]+)\s*:", r'"\1":', piece) for n, piece in pieces)
        return {"name": function[1], "arguments": json.loads("".join(quoted))}
    if function := re.match(r"([\w.-]+)\s*(?:<arg_key>|\Z)", body):
        pairs = re.findall(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", body, re.DOTALL)
        return _typed(function[1], pairs, tools)
    return json.loads(body, strict=False)


def _typed(name: str, pairs: list[tuple[str, str]], tools: Parameters) -> Function:
    """These formats write a string without quotes, so only the schema tells "7" from 7."""
    kinds = {key: schema.get("type") for key, schema in tools.get(name, {}).items()}
    return {"name": name, "arguments": {k: v if kinds.get(k) == "string" else json_or_text(v) for k, v in pairs}}


def _json_values(text: str) -> Iterator[Any]:
    while (text := text.lstrip(" \t\r\n;,")).startswith(("{", "[")):
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        yield from value if isinstance(value, list) else [value]
        text = text[end:]


def _python_calls(text: str, tools: Parameters) -> list[Function]:
    """Those that the text begins with. Nothing is evaluated but literals."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(_with_aliases(text, tools)).body
    except SyntaxError as error:
        earlier = text.splitlines()[: (error.lineno or 1) - 1]
        if not earlier or re.match(rf"\s*(?:{any_of(tools)})\(", _without_aliases(error.text or "")):
            raise ValueError(error.msg) from None
        return _python_calls("\n".join(earlier), tools)
    values = [
        getattr(statement, "value", None) if isinstance(statement, ast.Expr) else None for statement in statements
    ]
    nodes = [node for value in values for node in (value.elts if isinstance(value, ast.List) else [value])]
    if not nodes or not isinstance(nodes[0], ast.Call):
        raise ValueError("write it as tool(argument=value), on a line of its own")
    return [_python_call(node, tools) for node in nodes if isinstance(node, ast.Call)]


def _with_aliases(text: str, tools: Parameters) -> str:
    """For names that Python cannot read, such as `get-time` or `from`."""
    names = {name for tool, arguments in tools.items() for name in (tool, *arguments)}
    odd = any_of(name for name in names if name and (not name.isidentifier() or iskeyword(name)))
    pattern = rf"({_STRING})|(?<![\w.-])({odd})(?=\s*[(=])"
    return re.sub(pattern, lambda found: found[1] or f"_alias_{found[2].encode().hex()}_", text)


def _without_aliases(text: str) -> str:
    return re.sub(r"_alias_((?:[0-9a-f]{2})+)_", lambda found: bytes.fromhex(found[1]).decode(errors="replace"), text)


def _python_call(node: ast.Call, tools: Parameters) -> Function:
    name = _without_aliases(ast.unparse(node.func))
    order = [*tools.get(name, ()), *(f"argument_{number}" for number in range(1, len(node.args) + 1))]
    named = [(_without_aliases(str(keyword.arg)), keyword.value) for keyword in node.keywords]
    pairs = [*zip(order, node.args, strict=False), *named]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("it gives an argument twice")
    return checked({"name": name, "arguments": {key: _literal(value) for key, value in pairs}})


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _literal(node: ast.expr) -> Any:
    try:
        return json.loads(json.dumps(ast.literal_eval(_WithJsonConstants().visit(node))))
    except (ValueError, TypeError):
        raise ValueError(f"{ast.unparse(node):.60} is no value; put text in quotes") from None
