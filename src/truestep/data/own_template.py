"""A chat template of the user's own, which `data.chat_template` gives as a file or as text."""

from pathlib import Path

from truestep.data.config import DataConfig
from truestep.errors import UserError


def is_template_text(text: str) -> bool:
    return "{{" in text or "{%" in text


def own_template(config: DataConfig) -> str | None:
    given = config.chat_template
    if isinstance(given, bool):
        return None
    try:
        text = given if is_template_text(given) else Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.chat_template: {given} cannot be read ({error}). Give a .jinja file in UTF-8, a template's text, "
            "true or false."
        ) from error
    if not is_template_text(text) or (text is not given and given.endswith(".json")):
        raise UserError(
            f"data.chat_template: {given} is no Jinja template. Give a file with the template's text alone."
        )
    return text
