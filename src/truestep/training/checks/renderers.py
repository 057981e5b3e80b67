"""The renderers of a student and its teachers, once their tokenizers are known to fit each other."""

from dataclasses import dataclass
from typing import NamedTuple

from truestep.data.render import Renderer, tokens_of
from truestep.environments.environment import Environment, tool_prompt
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.teachers.config import TeacherConfig
from truestep.teachers.pairing import check_same_tokens
from truestep.teachers.spelling import Spelling

# For a teacher that has no chat template, and none of the tokens in the student's.
_DIALOGUE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m['role'] | capitalize }}: {{ m['content'] }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


class Spellings(NamedTuple):
    student: Spelling
    teacher: Spelling


@dataclass(frozen=True)
class Renderers:
    student: Renderer
    teachers: dict[int, Renderer]  # of those that are other models, by their places in the recipe
    spellings: dict[int, Spellings]  # of those with another tokenizer
    critic: Renderer | None  # if it has a path of its own

    @classmethod
    def load(cls, recipe: Recipe, environment: Environment | None = None) -> "Renderers":
        """A model without a chat template borrows that of one with its tokenizer."""
        tools, configs = tool_prompt(recipe.environment, environment), recipe.teacher_models
        others = [i for i, one in configs.items() if one.align == "bytes" and tokens_of(one) != tokens_of(recipe.model)]
        alike, data = [index for index in configs if index not in others], recipe.data
        if isinstance(data.chat_template, str):  # it is the student's, and a teacher that has one keeps that
            student = Renderer.load(recipe.model, data, tools=tools)
            data = data.model_copy(update={"chat_template": True})
            teachers = {i: Renderer.load(one, data, student if i in alike else None) for i, one in configs.items()}
        else:
            teachers = {index: Renderer.load(config, data) for index, config in configs.items()}
            student = Renderer.load(recipe.model, data, teachers[alike[0]] if alike else None, tools)
        vocabulary = student.tokenizer.get_vocab() if teachers or recipe.rollout.stop_ids or recipe.critic else {}
        for index in alike:
            remedy = "Choose a teacher of the student's family, or set teacher.align=bytes."
            check_same_tokens(vocabulary, teachers[index].tokenizer.get_vocab(), "teacher", configs[index].path, remedy)
        for index in others:
            _check_can_align(recipe, configs[index], teachers[index])
            if not teachers[index].tokenizer.chat_template and student.tokenizer.chat_template and data.chat_template:
                teachers[index] = Renderer.load(configs[index], data.model_copy(update={"chat_template": _DIALOGUE}))
        spellings = {
            index: Spellings(Spelling(student.tokenizer), Spelling(teachers[index].tokenizer)) for index in others
        }
        critic = None
        if model := recipe.language_models.get("critic"):
            critic, remedy = Renderer.load(model, recipe.data, student), "Choose a critic of the model's family."
            check_same_tokens(vocabulary, critic.tokenizer.get_vocab(), "critic", model.path, remedy)
        if unknown := set(recipe.rollout.stop_ids) - set(vocabulary.values()):
            raise UserError(f"rollout.stop_ids: the tokenizer has no id {min(unknown)}. Use ids that it has.")
        return cls(student, teachers, spellings, critic)


def _check_can_align(recipe: Recipe, config: TeacherConfig, renderer: Renderer) -> None:
    cause = f"teacher.align: {config.path} has another tokenizer than the student"
    if recipe.environment.plays:
        raise UserError(f"{cause}, and another way to write calls. For episodes, choose one of the student's family.")
    if not config.top_k:
        raise UserError(f"{cause}, so no divergence over the whole vocabulary is exact. Set teacher.top_k above 0.")
    if renderer.tokenizer.eos_token_id is None:
        raise UserError(f"{cause}, and no end token. Give its tokenizer an eos_token.")
