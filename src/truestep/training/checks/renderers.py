"""The renderers of a student and its teachers, once their tokenizers are known to fit each other."""

from dataclasses import dataclass

from truestep.data.render import Renderer
from truestep.environments.environment import Environment, tool_prompt
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.teachers.pairing import check_same_tokens


@dataclass(frozen=True)
class Renderers:
    student: Renderer
    teachers: list[Renderer]
    critic: Renderer | None = None  # if it has a path of its own

    @classmethod
    def load(cls, recipe: Recipe, environment: Environment | None = None) -> "Renderers":
        tools = tool_prompt(recipe.environment, environment)
        if isinstance(recipe.data.chat_template, str):  # it is the student's, and a teacher that has one keeps that
            student, data = (
                Renderer.load(recipe.model, recipe.data, tools=tools),
                recipe.data.model_copy(update={"chat_template": True}),
            )
            teachers = [Renderer.load(teacher, data, template_from=student) for teacher in recipe.teachers]
        else:
            teachers = [Renderer.load(teacher, recipe.data) for teacher in recipe.teachers]
            student = Renderer.load(
                recipe.model, recipe.data, template_from=teachers[0] if teachers else None, tools=tools
            )
        for renderer, config in zip(teachers, recipe.teachers, strict=True):
            remedy = "Choose a teacher of the student's family."
            check_same_tokens(
                student.tokenizer.get_vocab(), renderer.tokenizer.get_vocab(), "teacher", config.path, remedy
            )
        critic = None
        if model := recipe.models.get("critic"):
            critic, remedy = Renderer.load(model, recipe.data, student), "Choose a critic of the model's family."
            check_same_tokens(student.tokenizer.get_vocab(), critic.tokenizer.get_vocab(), "critic", model.path, remedy)
        if unknown := set(recipe.rollout.stop_ids) - set(student.tokenizer.get_vocab().values()):
            raise UserError(f"rollout.stop_ids: the tokenizer has no id {min(unknown)}. Use ids that it has.")
        return cls(student, teachers, critic)
