"""verl's keys for PPO's critic: the `critic` section."""

from truestep.compat.ledger import RecipeKeys
from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.ignored import NO_EFFECT, reason_to_ignore
from truestep.compat.verl.inputs import lora
from truestep.compat.verl.keys import CRITICS_SCHEDULE, KEYS, MODEL, SHARED_WITH_THE_CRITIC


def critic(verl: Arguments, backend: str, is_needed: bool) -> RecipeKeys | None:
    if not is_needed:
        if verl["critic.enable"]:
            verl.notice("critic.enable", "this estimator reads no values, so no critic is trained")
        if verl["trainer.critic_warmup"] > 1:
            verl.refuse("trainer.critic_warmup", "there is no critic to warm up. Set it to 0")
        return None
    if verl["critic.enable"] is False:
        verl.refuse("critic.enable", "gae needs a critic. Remove it, or set algorithm.adv_estimator=grpo")
    path = verl["critic.model.path"]
    verl.notices.append(
        f"The critic starts from {path or f'{MODEL}.path'}. Unless that is a classifier, its value head starts at 0, "
        "where verl's is random."
    )
    section = {
        "path": None if path == verl[f"{MODEL}.path"] else path,
        "lora": lora(verl, "critic.model", backend),
        "lr": verl["critic.optim.lr"],
        "clip": verl["critic.cliprange_value"],
        "warmup_steps": max(0, verl["trainer.critic_warmup"] - 1),  # verl names the actor's first step
    }
    _note_differences(verl)
    for key in verl.unread_under("critic"):
        if key not in KEYS and reason_to_ignore(key) == NO_EFFECT:
            verl.refuse(key, "this key of the critic is unknown, and could change what is learnt. Remove it")
    return section


def _note_differences(verl: Arguments) -> None:
    for own, actors in SHARED_WITH_THE_CRITIC.items():
        follows_the_actor = own not in verl and ".optim." not in own  # as verl's own default does
        if not follows_the_actor and verl[own] != verl[actors]:
            verl.notice(own, f"not applied: the critic has the actor's, {verl[actors]}")
    for key in CRITICS_SCHEDULE:
        if verl[key] not in (None, 0, KEYS[key].default):
            verl.notice(key, "not applied: the critic's rate is constant")
