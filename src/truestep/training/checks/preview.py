"""What a run says of its model as it loads it, for `check`, which loads none."""

from truestep.models.ends import listed_vocabulary, with_end_of_replies
from truestep.models.loading import build_without_weights, prepare_for_training
from truestep.models.lora import report_coverage
from truestep.training.checks.plan import Plan


def preview_model(plan: Plan) -> None:
    recipe, tokenizer = plan.recipe, plan.renderers.student.tokenizer
    module = build_without_weights(recipe.model)
    vocabulary = listed_vocabulary(module, tokenizer, recipe.model)
    with_end_of_replies(vocabulary, tokenizer, recipe.data.template_kwargs, is_taught=not recipe.samples)
    if recipe.model.lora:
        prepare_for_training(module, recipe.model, recipe.seed)
        report_coverage(module, recipe.model.lora)
