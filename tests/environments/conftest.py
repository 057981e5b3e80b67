from functools import cache

import agents
import pytest
import transformers


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """By template, a tiny model's folder and its tokenizer."""

    @cache
    def saved(name):
        path = agents.save_agent(tmp_path_factory.mktemp(name), name)
        return path, transformers.AutoTokenizer.from_pretrained(path)

    return saved


@pytest.fixture
def play(agent, monkeypatch, tmp_path):
    """A run in which SmolLM2's template meets these turns. Each gets its end token."""

    def play(say, environment, name="smollm2", output="run", **sections):
        path, tokenizer = agent(name)

        def ended(*place):
            text = say(*place) if callable(say) else say[min(place[-1], len(say) - 1)]
            return text if text.endswith("|>") or text.endswith("_response>") else text + agents.FAMILIES[name].end

        agents.dictate(monkeypatch, tokenizer, ended)
        return agents.train(path, tmp_path / output, environment, **sections)

    return play
