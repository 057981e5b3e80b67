"""Everything about a run that can be known without its weights."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from truestep.algorithms.choice import build_algorithm
from truestep.data.lengths import drop_overlong
from truestep.data.load import Data, shared_rows
from truestep.data.rowset import IRREGULAR, RowSet
from truestep.data.targets import Kind
from truestep.engines.setup import check_supported
from truestep.environments.agent.rows import row_for_agent, shown_row
from truestep.environments.environment import Environment
from truestep.errors import UserError
from truestep.launch.layout import layout_here, needs_group, runs_elsewhere
from truestep.models.loading import read_architecture
from truestep.recipes.recipe import Recipe
from truestep.records import Row
from truestep.rewards.scorer import Scorer
from truestep.runs.origin import START
from truestep.runs.trackers import missing_trackers
from truestep.samplers.config import SamplerConfig
from truestep.system.ranks import ONE_RANK, Ranks
from truestep.teachers.config import TeacherConfig
from truestep.teachers.routing import teacher_of
from truestep.training.checks.critic import check_critic, describe_critic
from truestep.training.checks.episodes import describe_episodes
from truestep.training.checks.renderers import Renderers
from truestep.training.checks.resources import check_models_take, estimate_resources, shortest_context
from truestep.training.checks.routes import check_has_experts
from truestep.training.checks.servers import describe_servers
from truestep.training.checks.teachers import describe_teachers, with_needed_alignment
from truestep.training.checks.unused import check_mapped_are_used, check_replies_are_meant, warn_of_unused
from truestep.training.checks.weights import check_weights, describe_weights
from truestep.training.export import as_plain_model

logger = logging.getLogger(__name__)

_ROWS_TO_TRY = 1000


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # its models are plain Hugging Face ones
    data: Data  # without what is too long
    renderers: Renderers
    scorer: Scorer
    longest: int  # tokens in a sequence
    findings: list[str]
    with_replies: dict[str, RowSet]  # of each held-out set of `sft` or `dpo`, the rows that get a loss
    environment: Environment | None = None

    @property
    def total_steps(self) -> int:
        if self.recipe.epochs is None:
            return self.recipe.steps or 0
        return max(
            1, math.ceil(round(self.recipe.epochs * len(self.data.train) / self.recipe.rollout.prompts_per_step, 6))
        )

    @property
    def first_row_title(self) -> str:
        environment = self.recipe.environment
        if self.recipe.algorithm.row_kind != "prompt" or environment.needs_prompts:
            return "The first row, as the model gets it"
        if environment.has_agent:
            return "The first row, as the agent gets it"
        return "The first row, as the model gets it, before what the environment's reset adds"

    def first_row(self) -> str:
        """With its special tokens, and for `sft` and `dpo` with what is trained."""
        renderer, row, kind = self.renderers.student, self.data.train[0], self.recipe.algorithm.row_kind
        if kind == "prompt" and self.environment and self.recipe.environment.has_agent:
            return shown_row(row_for_agent(row, renderer.template, self.environment))
        if kind == "prompt":
            return renderer.prompt(row).text
        reply = renderer.replies(row, kind)[0]
        trained = renderer.tokenizer.decode(reply.ids[reply.trained])
        return f"{reply.prompt.text}{renderer.tokenizer.decode(reply.ids)}\nOf that, this is trained:\n{trained}"


class _Fitted(NamedTuple):
    data: Data
    longest: int
    findings: list[str]
    with_replies: dict[str, RowSet]
    columns: dict[str, None]


def plan_data(
    recipe: Recipe, data: Data, scorer: Scorer, environment: Environment | None = None, ranks: Ranks = ONE_RANK
) -> Plan:
    """Fits the rows to the models, the teachers and the rewards."""
    renderers = ranks.locally(lambda: Renderers.load(recipe, environment))
    recipe = with_needed_alignment(recipe, renderers)
    ranks.locally(lambda: scorer.open_models(recipe.rewards))
    fitted = ranks.once(lambda: _fit(recipe, data, renderers, scorer, environment))
    data, longest, findings, with_replies, scorer.columns = fitted
    return Plan(recipe, data, renderers, scorer, longest, findings, with_replies, environment)


def _fit(recipe: Recipe, data: Data, renderers: Renderers, scorer: Scorer, environment: Environment | None) -> _Fitted:
    kind, room = recipe.algorithm.row_kind, shortest_context(recipe) - recipe.rollout.max_new_tokens
    findings, longest = [], 0

    def fitted(name: str, rows: RowSet, kind: Kind) -> RowSet:
        nonlocal longest
        if not rows:
            return rows
        limit = recipe.data.max_prompt_tokens if kind == "prompt" else recipe.data.max_sequence_tokens
        kept, lengths = drop_overlong(rows, renderers.student, limit, kind, room)
        reach = lengths.longest_kept + (recipe.rollout.max_new_tokens if kind == "prompt" else 0)
        if kind != "prompt":
            check_replies_are_meant(recipe, kept)
            check_models_take(recipe, reach)
        longest = max(longest, reach)
        findings.append(
            f"{name}: {lengths.rows} rows of {lengths.median} tokens (median; the longest has "
            f"{'about ' * lengths.longest_is_estimated}{lengths.longest}); {lengths.dropped} over {limit} are dropped."
        )
        return kept

    train, sets, with_replies = fitted("Training data", data.train, kind), {}, {}
    for name, rows in data.eval.items():
        label, rows = f"Evaluation set '{name}'", rows[: recipe.eval.max_rows]
        if kind == "prompt" or not recipe.rewards:
            sets[name] = with_replies[name] = fitted(label, rows, kind)
            continue
        sets[name] = fitted(label, rows, "prompt")
        try:  # whatever is wrong with the replies, the rewards get every prompt
            with_replies[name] = fitted(f"{label}, with its replies", sets[name], kind)
        except UserError as error:
            with_replies[name] = rows[:0]
            findings.append(f"{label} gets rewards and no loss, because of {error}")
    data = replace(data, train=train, eval=sets)
    everything = [rows for rows in (train, *sets.values()) if rows]
    renderers.student.report()
    warn_of_unused(recipe, renderers, tried := _some_of(everything))

    irregular = (rows.select(np.flatnonzero(rows.outlines()[0] == IRREGULAR)) for rows in everything)
    is_routed = any(teacher.serves for teacher in recipe.teachers)
    with_images = islice((row for rows in irregular for row in rows if row.images), None if is_routed else 1)
    shown = {teacher_of(row, recipe.teachers) if is_routed else 0 for row in with_images}
    teachers = [teacher for index, teacher in recipe.teacher_models.items() if index in shown or not is_routed]
    check_models_take(recipe, longest, with_images=[recipe.model, recipe.value_model, *teachers] if shown else [])
    if is_routed:
        for row in (row for rows in everything for row in rows):
            teacher_of(row, recipe.teachers)
    findings += describe_teachers(recipe, renderers, _some_of([train]) if train else tried, trains=bool(train))
    if train and sets and (shared := shared_rows(data)):
        logger.warning(f"{shared} evaluation rows are also trained on, so their scores will flatter. Remove them.")
    rewarded = everything if recipe.samples else list(sets.values())
    scorer.check_every_row(row for rows in rewarded for row in rows)
    trial = scorer.try_on(tried if recipe.samples else _some_of(rewarded), plays=environment is not None)
    findings += [f"Reward {line}." for line in trial]
    if environment and recipe.needs_sampler:
        longest = int(min(longest + recipe.environment.room(recipe.rollout.max_new_tokens), shortest_context(recipe)))
        findings.append(describe_episodes(recipe, renderers.student, environment))
    return _Fitted(data, longest, findings, with_replies, scorer.columns)


def plan_training(
    recipe: Recipe, data: Data, scorer: Scorer, environment: Environment | None, resumes: bool, ranks: Ranks
) -> Plan:
    here = not runs_elsewhere(recipe)

    def check_parts() -> None:
        build_algorithm(recipe.algorithm, recipe.rollout)  # imports a user's functions, and checks what they take
        check_supported(recipe.model, recipe.engine, architecture := read_architecture(recipe.model), here)
        check_has_experts(recipe, architecture)
        check_critic(recipe, here)
        check_weights(recipe, not here or needs_group(recipe, layout_here(recipe).ranks), here)
        if isinstance(recipe.sampler, SamplerConfig) and recipe.sampler.is_installed:
            recipe.sampler.load_factory()

    ranks.locally(check_parts)
    plan = plan_data(recipe, data, scorer, environment, ranks)
    ranks.once(lambda: check_mapped_are_used(recipe, [plan.data.train, *plan.data.eval.values()]))
    for message in missing_trackers(recipe.log.trackers if here else ()):
        logger.warning(message)
    resources = ranks.locally(lambda: estimate_resources(recipe, plan.longest, resumes) + describe_servers(recipe))
    return replace(
        plan, findings=plan.findings + describe_critic(recipe, plan.total_steps) + describe_weights(recipe) + resources
    )


def with_plain_models(recipe: Recipe, cleanup: ExitStack, resumes: bool = False) -> Recipe:
    """Merged models last until `cleanup` ends. Where there is none, a kill leaves nothing in `TMPDIR`."""

    def scratch() -> Path:
        return Path(cleanup.enter_context(TemporaryDirectory(prefix="truestep-")), START)

    kept_start = Path(recipe.output) / START
    if resumes and kept_start.is_dir():
        model = recipe.model.model_copy(update={"path": str(kept_start), "revision": None})
    else:
        model = as_plain_model(recipe.model, scratch)
    teachers = [as_plain_model(one, scratch) if isinstance(one, TeacherConfig) else one for one in recipe.teachers]
    critic = recipe.critic
    if critic and critic.path:
        plain = as_plain_model(critic.beside(model), scratch)
        critic = critic.model_copy(update={"path": plain.path, "revision": plain.revision})
    return recipe.model_copy(update={"model": model, "teacher": teachers or None, "critic": critic})


def _some_of(sets: list[RowSet]) -> list[Row]:
    """The first rows of each, and as many spread over the rest."""
    spread = ((rows[:_ROWS_TO_TRY], rows[_ROWS_TO_TRY :: max(1, len(rows) // _ROWS_TO_TRY)]) for rows in sets)
    return [row for first, rest in spread for row in (*first, *rest)]
