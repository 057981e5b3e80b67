"""Agent programs: what their requests become, and that the trainer sees what the sampler saw."""

import agents
import naive
import playground
import programs
import pytest
import toy
from agents import FAMILIES


def agent_of(program, **more):
    return {"agent": program, "in_process": True} | more


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_2", "gptoss", "gemma4", "gemma3", "smollm2"])
def test_an_agent_has_the_tokens_of_the_same_episode_played_with_tools(agent, play, name):
    script = [FAMILIES[name].call, FAMILIES[name].call, FAMILIES[name].answer]
    sections = {"name": name, "rollout": {"prompts_per_step": 1}}
    expected = toy.samples(play(script, {"tools": [playground.add], "in_process": True}, output="tools", **sections))
    result = play(script, agent_of(programs.adds), **sections)
    lines = toy.samples(result)
    for key in ("prompt_ids", "completion_ids", "trained", "messages", "turns"):
        assert [line[key] for line in lines] == [line[key] for line in expected]
    assert lines[0]["rewards"]["turns"] == 1 and result.metrics[-1]["tool_calls_mean"] == 2
    assert result.metrics[-1]["logp_diff_abs_mean"] < 2e-5
    agents.assert_logprobs_are_the_models(naive.load(agent(name)[0]), lines[:1])


def test_in_workers(play):
    result = play(["add(1, 2)", "3"], {"agent": programs.adds, "workers": 1})
    assert [line["turns"] for line in toy.samples(result)] == [2] * 4
