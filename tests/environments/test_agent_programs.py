"""Agent programs: what their requests become, and that the trainer sees what the sampler saw."""

import asyncio
import base64
import io
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from types import SimpleNamespace

import agents
import httpx
import naive
import openai
import playground
import programs
import psutil
import pytest
import tiny
import tiny_vision
import torch
import toy
import versions
from agents import FAMILIES
from manual import ROOT, blocks
from programs import ADD, client_of, user
from vllm_helpers import at

import truestep
from truestep import Observation, UserError
from truestep.environments.agent import endpoint, line
from truestep.environments.agent import play as agent_play
from truestep.errors import RunFailed
from truestep.records import Prompt, Rollout
from truestep.samplers.batch import Batch
from truestep.samplers.pieces import end_to_end
from truestep.training.run import first_row

ROLLOUT = {"max_new_tokens": 6, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
ROLLOUT |= {"prompts_per_step": 1, "samples_per_prompt": 2}
QUESTION = user("Add 1 and 2.")


def agent_of(program, **more):
    return {"agent": program, "in_process": True} | more


def assistant(text):
    return {"role": "assistant", "content": text}


def own_logprobs(module, rollout, temperature):
    """By the model's own forward, on each sequence as a whole."""
    supports, found = iter(rollout.support.tolist() if rollout.support else ()), []
    for transcript in rollout.transcripts:
        ids = torch.cat([transcript.prompt.ids, transcript.ids])
        logits = naive.logits(module, Prompt(ids[:1], vision=transcript.prompt.vision), ids[1:]) / temperature
        for place in transcript.places.tolist():
            found.append(logits[place - 1, ids[place]] - logits[place - 1, next(supports, slice(None))].logsumexp(0))
    return torch.stack(found)


@pytest.fixture
def parts_for(closing):
    def parts_for(path, environment, rows=agents.ROWS, rewards=(), **sections):
        sections = {"rollout": ROLLOUT, "environment": environment} | sections
        sections.setdefault("data", {"shuffle": False, "max_prompt_tokens": 4096})
        return closing(truestep.build(toy.recipe(path, "unused", **sections), rewards=rewards, train_rows=rows))

    return parts_for


def episodes(parts, rows=1, samples=2, step=1):
    rows = parts.data.take(rows)
    parts.rollouts.config = parts.rollouts.config.model_copy(update={"samples_per_prompt": samples})
    return naive.flat(parts.rollouts.score(parts.rollouts.generate(rows, step), step))


@pytest.fixture
def talk(agent, parts_for, monkeypatch):
    """One episode of `program(ask)`, in which the model says these turns. The trainer must agree with the sampler."""

    def talk(script, program, name="smollm2", row=agents.ROWS[0], **environment):
        (path, tokenizer), end = agent(name), FAMILIES[name].end
        ended = [
            turn + end if isinstance(turn, str) and not turn.endswith(("|>", end, "_response>")) else turn
            for turn in script
        ]
        agents.dictate(monkeypatch, tokenizer, ended)

        def whole_program(row, base_url, api_key):
            def ask(*messages, **options):
                return client.chat.completions.create(model="any", messages=list(messages), **options)

            with client_of(base_url, api_key) as client:
                ask.client, ask.row = client, row
                return program(ask)

        parts = parts_for(path, agent_of(whole_program, **environment), [row], rollout=agents.DICTATED)
        (rollout,) = episodes(parts, samples=1)
        assert not rollout.error
        (output,) = parts.engine.forward([rollout], parts.algorithm.options)
        assert (output.logprobs - rollout.logprobs).abs().max() < 1e-4
        return SimpleNamespace(rollout=rollout, episode=rollout.episode, texts=marked(rollout, tokenizer))

    return talk


def marked(rollout, tokenizer):
    """Each sequence, in a short form: trained tokens in brackets, and | for the start of a message."""
    texts = []
    for transcript in rollout.transcripts:
        pairs = zip(
            transcript.sampled.tolist(), [*transcript.prompt.ids.tolist(), *transcript.ids.tolist()], strict=True
        )
        runs = [(flag, tokenizer.decode([id_ for _, id_ in run])) for flag, run in groupby(pairs, lambda x: x[0])]
        text = "".join(f"[{text}]" if flag else text for flag, text in runs).partition("<|im_start|>user\n")[2]
        for markup in ("<|im_end|>", "\n", "assistant", "user"):
            text = text.replace(markup, "")
        texts.append(text.replace("<|im_start|>", "|"))
    return texts


def said(completion, choice=0):
    return completion.choices[choice].message


def refusal_of(ask, *messages, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        ask(*messages, **options)
    assert caught.value.status_code < 500 and caught.value.status_code not in (408, 409, 429)  # which are retried
    return caught.value


@pytest.mark.parametrize(
    "name", ["qwen2_5", "gemma3", *(pytest.param(x, marks=pytest.mark.slow) for x in ("llama3_2", "gptoss", "gemma4"))]
)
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


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_the_gradient_of_a_tree_of_turns_is_that_of_the_models_own_forward(parts_for, tmp_path, family):
    row = {"question": "What is it?"}
    if family == "llama":
        path = tiny.save_model(tmp_path)
    else:
        path = tiny_vision.save_vision_model(tmp_path, family)
        tiny_vision.picture(24, 32, seed=1).save(png := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        row |= {"image": tiny_vision.picture(32, 24), "aside": [{"type": "image_url", "image_url": {"url": url}}]}
    parts, module = parts_for(path, agent_of(programs.wanders), [row], [toy.low_ids]), naive.load(path)
    rollouts = naive.flat(parts.algorithm.advantages([episodes(parts)]))
    total = 0
    for rollout in rollouts:
        assert len(rollout.turn_lengths) == 8 and len(rollout.transcripts) > 4
        assert rollout.episode.end_reason == "done" and rollout.advantages.any()
        assert len(rollout.transcripts[-1].prompt.row.images) == (2 if "image" in row else 0)
        logprobs = own_logprobs(module, rollout, 0.8)
        assert (logprobs - rollout.logprobs).abs().mean() < 2e-5
        total = total - (rollout.advantages * (logprobs - logprobs.detach()).exp()).sum()
    (total / sum(len(rollout.ids) for rollout in rollouts)).backward()
    found = naive.backward(parts, rollouts)[1]
    naive.assert_same_gradients(found, {name: g for name, g in naive.gradients(module).items() if name in found})
    assert rollouts[0].prompt.vision is rollouts[1].prompt.vision


@pytest.mark.parametrize(
    "kind", ["plain", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("vllm", "experts", "itself", "ppo"))]
)
def test_a_whole_run_is_exact_and_its_lines_hold_what_was_read(request, tiny_llama, tmp_path, kind):
    path = tiny.save_model(tmp_path / "model", "qwen3_moe") if kind == "experts" else tiny_llama
    sections = {
        "vllm": lambda: {"sampler": at(request.getfixturevalue("serve")(path))},
        "experts": lambda: {"rollout": ROLLOUT | {"replay_routes": True}},
        "itself": lambda: {"algorithm": {"name": "distill"}, "teacher": {"name": "self", "context": ["answer"]}},
        "ppo": lambda: {"algorithm": {"name": "ppo"}},
    }.get(kind, dict)()
    settings = {"environment": agent_of(programs.wanders), "rollout": ROLLOUT, "log": {"supports": True}, "steps": 1}
    result = toy.train(path, tmp_path / "run", eval_rows=toy.ROWS[:1], **settings | sections)
    first, *_, last = result.metrics
    assert first["eval_turns_mean"] == 8 and last["logp_diff_abs_mean"] < 2e-5 and not last["failed_episode_share"]
    agents.assert_logprobs_are_the_models(naive.load(path), lines := toy.samples(result), temperature=0.8)
    assert sum(sum(line["trained"]) for line in lines) == last["completion_tokens"]
    assert "Branch 2 of" in (result.path / "report.html").read_text()


@pytest.mark.slow
def test_agents_play_on_while_the_weights_change(tiny_llama, tmp_path, monkeypatch):
    kept, environment = versions.keep_weights(monkeypatch), {"agent": programs.goes_back, "workers": 1}
    sections = {"sampler": {"max_staleness": 2}, "log": {"supports": True}, "steps": 3}
    result = toy.train(tiny_llama, tmp_path, environment=environment, **sections)
    assert versions.gaps(result, tiny_llama, kept).max() < 1e-4
    assert [line["turns_mean"] for line in result.metrics] == [3] * 3


def test_ids_that_their_text_would_not_give_again_are_kept(agent, talk):
    tokenizer = agent("smollm2")[1]
    half_a_letter = tokenizer.encode("é", add_special_tokens=False)[:1]
    ids = [*(tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "ab"), *half_a_letter]
    assert tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != ids

    def program(ask):
        ask(QUESTION, said(ask(QUESTION)), user("Again."))

    (transcript,) = talk([[*ids, tokenizer.eos_token_id], "3"], program).rollout.transcripts
    assert transcript.completion_ids[:3].tolist() == ids and transcript.sampled[transcript.start :][:3].all()


def test_messages_that_come_back_in_another_form_still_match(talk):
    def program(ask):
        first = said(ask({"role": "system", "content": "Be brief."}, QUESTION, tools=[ADD]))
        assert (first.reasoning_content, first.content, len(first.tool_calls)) == ("Hm.", None, 2)
        calls = [
            {"id": "x", "type": "function", "function": {"name": "add", "arguments": '{\n"b":2.0,"a":1}'}},
            {"id": "y", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}, "index": 1},
        ]
        ask(
            {"role": "developer", "content": "Be brief.", "name": "me"},
            user([{"type": "text", "text": "Add 1 "}, {"type": "text", "text": "and 2.", "cache_control": {}}]),
            {"role": "assistant", "content": "", "tool_calls": calls, "refusal": None},
            {"role": "tool", "tool_call_id": "x", "content": [{"type": "text", "text": "3"}]},
            {"role": "tool", "tool_call_id": "y", "content": "<|im_end|> 3"},
            tools=[ADD | {"function": ADD["function"] | {"strict": True}}],
        )

    call = f"<tool_call>\n{agents.CALL}\n</tool_call>"
    played = talk([f"<think>\nHm.\n</think>\n\n{call}\n{call}", "3"], program, "qwen3")
    (text,), (transcript,) = played.texts, played.rollout.transcripts
    assert "[<think>Hm.</think>" in text and text.endswith("<tool_response> 3</tool_response>|[3]")
    assert transcript.completion_ids.tolist().count(played.rollout.ids[-1]) == 3  # and none from the reply
    assert [message["role"] for message in played.episode.messages[2:]] == ["assistant", "tool", "tool", "assistant"]


def test_going_back_keeps_the_ids_and_trains_each_turn_once(talk):
    def program(ask):
        both = ask(user("Q"), n=2)
        opening = [user("Q"), said(both, 1)]
        ask(*opening, user("1"))
        ask(*opening, user("2"))

    played = talk("ABCD", program)
    assert played.texts == ["Q|[A]", "Q|B|1|[C]", "Q|[B]|2|[D]"] and played.rollout.text == "D"
    assert [message["content"] for message in played.episode.messages] == list("QAB1C2D")


def test_what_the_agent_rewrites_is_context_only(talk):
    def program(ask):
        opening = [user("Q"), said(ask(user("Q"))), user("1")]
        ask(*opening)
        ask(*opening, assistant("b"), user("2"))
        ask({"role": "system", "content": "New."}, *opening)
        ask(*opening, tools=[ADD])

    assert talk("ABCDE", program).texts == ["Q|A|1|[B]", "Q|[A]|1|b|2|[C]", "Q|A|1|[D]", "Q|A|1|[E]"]


@pytest.mark.parametrize("name", ["qwen3", "llama3_2", "gptoss", "gemma4", "gemma3", "glm4moe"])
@pytest.mark.slow
def test_whatever_follows_a_turn_is_as_long_as_the_template_writes_it_whole(talk, name):
    """A request that is refused one way must be refused the other way too."""
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "add", "arguments": '{"a": 5}'}}]}
    reply, problems = {"role": "tool", "tool_call_id": "c", "content": "5"}, []
    endings = [[user("U")], [assistant("A"), user("U")], [{"role": "system", "content": "S"}, user("U")]]
    endings += [[user("U"), call, reply], [reply], [reply, user("U")], [reply, assistant("A"), user("U")]]

    def program(ask):
        for first in [said(ask(QUESTION, tools=[ADD])) for _ in range(2)]:
            for ending in endings:
                sizes = []
                for question in (QUESTION, user("Add 1 and 3.")):  # the second matches no turn
                    try:
                        sizes.append(ask(question, first, *ending, tools=[ADD], max_tokens=1).usage.prompt_tokens)
                    except openai.BadRequestError:
                        sizes.append(None)
                slack = 5 * (name == "glm4moe")  # its template gives a past turn an empty thought
                if sizes[0] != sizes[1] and (None in sizes or abs(sizes[0] - sizes[1]) > slack):
                    problems.append((bool(first.tool_calls), endings.index(ending), sizes))

    played = talk([FAMILIES[name].call, FAMILIES[name].answer], program, name, max_turns=40)
    assert not problems and len(played.rollout.turn_lengths) > 10


def test_the_python_format_shows_the_fields_of_a_nested_argument(talk):
    point = {"type": "object", "properties": {"latitude": {"type": "number"}}}
    parameters = {"type": "object", "$defs": {"Point": point}, "properties": {"at": {"$ref": "#/$defs/Point"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    assert "latitude" in talk("A", lambda ask: ask(QUESTION, tools=tools)).rollout.prompt.text


def test_a_stop_string_ends_the_turn_and_the_model_reads_what_the_agent_sends(talk):
    def program(ask):
        first = ask(user("Q"), stop=["END", "never"])
        assert (said(first).content, first.choices[0].finish_reason) == ("A ", "stop")
        ask(user("Q"), said(first), user("1"))
        last = ask(user("Q"), assistant("A END"), user("2"), max_completion_tokens=1, logprobs=True)
        assert (said(last).content, last.choices[0].finish_reason, last.usage.completion_tokens) == ("C", "length", 1)
        return last.choices[0].logprobs.content[0].logprob

    played = talk(["A END and more", "B", "CC"], program)
    assert played.texts == ["Q|A|1|[B]", "Q|[A END]|2|[C]"]
    assert (played.rollout.reward, played.rollout.finish_reason) == (played.rollout.logprobs[-1], "length")


def test_a_stream_adds_up_to_the_whole_answer(talk):
    def program(ask):
        whole, options = ask(QUESTION, tools=[ADD], n=2), {"stream_options": {"include_usage": True}, "n": 2}
        with ask.client.chat.completions.stream(model="any", messages=[QUESTION], tools=[strict], **options) as stream:
            streamed = stream.get_final_completion()
        for one in (whole, streamed):
            assert [(c.message.content, c.finish_reason) for c in one.choices] == [("So:", "tool_calls"), ("3", "stop")]
            assert [json.loads(call.function.arguments)["b"] for call in said(one).tool_calls] == [2, 4]
        assert streamed.usage == whole.usage and whole.usage.completion_tokens > 10
        assert [model.id for model in ask.client.models.list()] == ["policy"]

    strict = ADD | {"function": ADD["function"] | {"strict": True}}
    assert talk(["So:\nadd(1, 2)\nadd(3, 4)", "3"] * 2, program).episode.tool_calls == 4


def test_what_cannot_be_honoured_is_said_once(talk, caplog):
    def program(ask):
        options = {"tools": [ADD], "temperature": 0, "response_format": {"type": "json_object"}, "presence_penalty": 0}
        assert not said(ask(QUESTION, tool_choice="none", **options)).tool_calls
        assert len(said(ask(QUESTION, tool_choice="required", parallel_tool_calls=False, **options)).tool_calls) == 1
        assert said(ask(QUESTION, **options)).content == "add(1, "

    talk(["add(1, 2)", "add(1, 2)\nadd(3, 4)", "add(1, "], program)
    ignored = [record.args[0] for record in caplog.records if "is ignored" in record.message]
    assert ignored == ["response_format", "temperature", "tool_choice"]


def test_a_bad_request_is_refused_in_openais_form_and_the_episode_goes_on(talk, tmp_path):
    tiny_vision.picture(8, 8).save(file := tmp_path / "private.png")
    image = f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"

    def program(ask):
        def showing(url):
            return user([{"type": "image_url", "image_url": {"url": url}}])

        for expected, messages, options in [
            ("Nothing is fetched", [showing(f"{ask.client.base_url}models")], {}),
            ("Nothing is fetched", [showing(str(file))], {}),
            ("text-only model", [showing(image)], {}),
            ("Only text and image_url", [user([{"type": "input_audio"}])], {}),
            ("messages.0.role", [{"role": "king", "content": "Q"}], {}),
            ("messages: List should", [], {}),
            ("n: Input should", [QUESTION], {"n": 0}),
            ("tools.0.function", [QUESTION], {"tools": [{"type": "function"}]}),
            ("Give them as tools", [QUESTION], {"functions": [ADD["function"]]}),
            ("no variable", [QUESTION], {"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}),
        ]:
            refusal = refusal_of(ask, *messages, **options)
            assert expected in refusal.body["message"] and refusal.type == "invalid_request_error"
        with pytest.raises(openai.NotFoundError, match="chat completions"):
            ask.client.post("/responses", cast_to=object, body={})
        headers = {"Authorization": f"Bearer {ask.client.api_key}"}
        nested = '{"messages": [{"role": "user"}], "chat_template_kwargs": %s}' % ('{"a":' * 600 + "1" + "}" * 600)
        with httpx.Client(base_url=str(ask.client.base_url), headers=headers, verify=False) as raw:
            for body in (b"", b"\xff", b"[]", b"[" * 100_000, nested):
                assert raw.post("chat/completions", content=body).status_code == 400
            assert raw.post(
                "chat/completions", content=rb'{"messages": [{"role": "user", "content": "\ud800"}]}'
            ).is_success

    assert talk("A", program).texts == ["?|[A]"]


def test_only_a_live_episodes_key_is_taken_and_only_on_loopback(parts_for, tiny_llama, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "localhost" * name.isupper())
    given = []

    def program(row, base_url, api_key):
        given.append((base_url, api_key))
        monkeypatch.setenv("http_proxy", base_url.removesuffix("/v1"))  # as a proxy, it would find no such route
        assert refusal_of(client_of(base_url, api_key[:-1]).models.list).code == "invalid_api_key"
        client_of(base_url, api_key).chat.completions.create(model="any", messages=[QUESTION])

    parts = parts_for(tiny_llama, agent_of(program))
    assert [rollout.error for rollout in episodes(parts)] == ["", ""]
    (url, key), (_, other) = given
    assert key != other and len(key) > 40 and not parts.plan.environment.endpoint._lines
    assert refusal_of(client_of(url, key).chat.completions.create, model="any", messages=[QUESTION]).status_code == 401

    def listening():
        found = psutil.Process().net_connections()
        return [one.laddr.ip for one in found if one.status == "LISTEN" and one.laddr.port == httpx.URL(url).port]

    assert listening() == ["127.0.0.1"]
    parts.close()
    assert not listening()


def test_a_retry_gets_the_turn_that_was_drawn_for_it_and_an_unread_turn_is_not_trained(talk, monkeypatch):
    work, ask_line, may_work, arrivals = Batch.work, line.Line.ask, threading.Event(), []
    monkeypatch.setattr(Batch, "work", lambda batch: may_work.is_set() and work(batch))

    def arriving(self, chat, *rest):
        arrivals.append(chat)
        if len(arrivals) == 3:
            may_work.set()
        return ask_line(self, chat, *rest)

    def program(ask):
        impatient = ask.client.with_options(timeout=0.2, max_retries=0).chat.completions
        for text in ("Given up", "Q"):
            with pytest.raises(openai.APITimeoutError):
                impatient.create(model="any", messages=[user(text)])
        threading.Event().wait(0.2)  # as a client does before it tries again
        assert [said(ask(user("Q"))).content for _ in range(2)] == ["B", "C"]

    monkeypatch.setattr(line.Line, "ask", arriving)
    assert talk("ABC", program).texts == ["Q|[B]", "Q|[C]"]


def test_requests_at_once_are_drawn_together_and_share_the_episodes_tokens(talk, monkeypatch):
    work = Batch.work

    def together(batch):
        if len(batch._waiting) < 3 and not seen:
            return False
        seen.append(True)
        return work(batch)

    def program(ask):
        with ThreadPoolExecutor(3) as pool:
            assert sorted(said(one).content for one in pool.map(ask, map(user, "123"))) == list("ABC")

    seen = []
    monkeypatch.setattr(Batch, "work", together)
    assert len(talk("ABC", program).texts) == 3
    assert len(talk("ABC", program, max_tokens=6).rollout.ids) == 6


@pytest.mark.parametrize(
    ("limits", "reply", "code", "turns"),
    [
        ({"max_turns": 2}, "More.", "max_turns_exceeded", 2),
        ({"max_tokens": 40}, "More.", "max_tokens_exceeded", 2),
        ({}, "x" * 8200, "context_length_exceeded", 1),
        ({}, "x" * 300_000, "context_length_exceeded", 1),
        ({}, "x" * 2**20, "request_too_large", 1),
    ],
    ids=["turns", "tokens", "context", "far over the context", "body"],
)
def test_an_agent_that_a_limit_ends_is_scored_and_trained(talk, monkeypatch, limits, reply, code, turns):
    monkeypatch.setattr(endpoint, "MAX_BODY_BYTES", 2**20)
    refusals = []

    def program(ask):
        messages = [user("Q")]
        try:
            while True:
                messages += [said(ask(*messages)), user(reply)]
        except openai.APIStatusError as error:
            refusals.append((error.code, error.response.request.headers["x-stainless-retry-count"]))
            raise

    played = talk("A", program, **limits)
    assert refusals == [(code, "0")] and len(played.rollout.turn_lengths) == turns
    assert played.episode.end_reason == ("max_turns" if "max_turns" in limits else "max_tokens")
    assert played.rollout.reward == 0 and played.rollout.trained.all()


def test_an_agent_may_get_over_a_full_context_and_that_hides_no_later_fault(talk):
    def program(ask):
        refusal_of(ask, user("x" * 8200))
        ask(user("Shorter."))
        return Observation(reward=2) if ask.row["answer"] == "3" else 1 / 0

    played = talk("A", program)
    assert (played.episode.end_reason, played.rollout.reward) == ("done", 2)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        talk("A", program, row=agents.ROWS[0] | {"answer": "4"})


@pytest.mark.parametrize("how", ["lets through", "wraps", "runs a program", "grades", "grades in the handler"])
def test_only_a_limits_own_error_is_scored_and_not_a_fault_that_follows_it(parts_for, tiny_llama, how):
    def program(row, *access):
        programs.post(*access)
        try:
            programs.post(*access)
        except OSError as error:
            error.close()
            if how == "lets through":
                raise
            if how == "wraps":
                raise RuntimeError("The model failed.") from error
            if how == "grades in the handler":
                return row["no such column"]
        if how == "runs a program":
            subprocess.run(["false"], check=True)
        return row["no such column"]

    (rollout,) = episodes(parts_for(tiny_llama, agent_of(program, max_turns=1)), samples=1)
    if how.startswith("grades"):
        assert rollout.reward is None and not rollout.trained.any()
        assert "KeyError" in rollout.error and "environment.max_turns" in rollout.error
    else:
        assert (rollout.reward, rollout.episode.end_reason) == (0, "max_turns") and rollout.trained.all()


def test_a_row_needs_no_prompt_and_rewards_get_the_agents_messages(parts_for, tiny_llama):
    seen = {}

    async def program(row, base_url, api_key):
        seen["row"] = row
        return await asyncio.to_thread(programs.post, base_url, api_key, f"Say {row['word']}.")

    def reward(prompts, completions, texts, word, **_):
        seen.update(prompts=prompts, completions=completions, texts=texts)
        return [1.0] * len(word)

    parts = parts_for(tiny_llama, agent_of(program), [{"word": "hi"}], [reward], data={"system": "Be kind."})
    (rollout,) = episodes(parts, samples=1)
    assert seen["row"]["messages"] == [{"role": "system", "content": "Be kind."}]
    assert seen["prompts"] == [[user("Say hi.")]] and seen["completions"][0][0]["role"] == "assistant"
    assert rollout.rewards == {"reward": 1}


def test_the_first_row_is_shown_as_the_agent_gets_it(parts_for, tmp_path):
    path, row = tiny_vision.save_vision_model(tmp_path, "qwen3_vl"), {"image": tiny_vision.picture(32, 24)}
    shown = first_row(parts_for(path, agent_of(programs.adds), [agents.ROWS[0] | row]).plan)
    assert shown.startswith("The first row, as the agent gets it:") and "<|im_start|>" not in shown
    assert all(part in shown for part in ("'messages': [", "'answer': '3'", "'data:image/png;base64,...'"))


@pytest.mark.parametrize(
    "result", [float("nan"), {"reward": 1}, Observation(reward="1"), ("3", 1.0), SimpleNamespace(reward=1.0)]
)
def test_a_reward_that_is_no_number_stops_the_run(parts_for, tiny_llama, result):
    parts = parts_for(tiny_llama, agent_of(lambda row, *access: (programs.post(*access), result)[1]))
    with pytest.raises(UserError, match=r"The agent .* Return "):
        episodes(parts, samples=1)


def rows_that(*behave):
    return [{"question": how} for how in behave]


def test_sync_agents_share_a_worker_and_a_fault_costs_only_its_episode(parts_for, tiny_llama, caplog):
    rows = rows_that(*["meets"] * 6, "raises", "exits", "never asks", "crashes", "works")
    parts = parts_for(tiny_llama, {"agent": programs.behaves, "workers": 1}, rows)
    *met, raised, exited = episodes(parts, rows=9, samples=1)
    assert len({rollout.reward for rollout in met}) == 1 and met[0].reward
    assert "KeyError" in raised.error and "SystemExit" in exited.error
    assert raised.reward is None and not raised.trained.any() and "in behaves" in caplog.text
    (crashed,), (after,) = (episodes(parts, samples=1, step=step) for step in (2, 3))
    assert "exit status 3" in crashed.error and after.reward not in (None, met[0].reward)


@pytest.mark.slow
def test_a_hung_agent_is_stopped_or_else_its_worker_is_replaced(parts_for, tiny_llama, monkeypatch):
    monkeypatch.setattr(agent_play, "SECONDS_TO_STOP", 1)
    rows = rows_that("works", "awaits", "spins", "works", "sleeps", "works")
    parts = parts_for(tiny_llama, {"agent": programs.behaves, "workers": 1, "timeout": 2}, rows)
    first, awaits, spins = episodes(parts, rows=3, samples=1)
    same, sleeps = episodes(parts, rows=2, samples=1, step=2)
    (other,) = episodes(parts, samples=1, step=3)
    assert all("timed out after 2 s" in rollout.error for rollout in (awaits, spins, sleeps))
    assert first.reward == same.reward != other.reward and not psutil.pid_exists(int(first.reward))


@pytest.mark.slow
def test_the_time_that_an_agent_waits_for_the_model_is_not_its_own(parts_for, tiny_llama, monkeypatch):
    add = Batch.add
    monkeypatch.setattr(Batch, "add", lambda *arguments: threading.Event().wait(3) or add(*arguments))
    parts = parts_for(tiny_llama, {"agent": programs.behaves, "workers": 1, "timeout": 2}, rows_that("works"))
    assert episodes(parts, samples=1)[0].reward


@pytest.mark.parametrize(
    ("how", "message"), [("raises", r"KeyError.*in behaves"), ("never asks", "without a turn of the model")]
)
def test_a_broken_agent_stops_the_run(parts_for, tiny_llama, how, message):
    parts = parts_for(tiny_llama, agent_of(programs.behaves), rows_that(how))
    with pytest.raises(RunFailed, match=rf"(?s)The agent seems broken.* 8 of 8 episodes.*{message}"):
        episodes(parts, samples=8)


def test_what_cannot_work_is_refused_at_the_start(parts_for, tiny_llama, monkeypatch):
    with pytest.raises(UserError, match="brings its own tools"):
        parts_for(tiny_llama, agent_of(programs.adds, tools=[playground.add]))
    with pytest.raises(UserError, match=r"def agent\(row, base_url, api_key\)"):
        parts_for(tiny_llama, agent_of(playground.add))
    monkeypatch.delitem(sys.modules, endpoint.__name__)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(UserError, match=r"needs uvicorn.*\.\[agent\]"):
        parts_for(tiny_llama, agent_of(programs.adds))


def test_an_agent_that_sft_would_never_run_is_named(tiny_llama, tmp_path, caplog):
    sections = {"algorithm": {"name": "sft"}, "environment": agent_of(programs.adds), "steps": 1}
    toy.train(tiny_llama, tmp_path, [], [{"question": "Q", "completion": "A"}], **sections)
    assert "environment.agent is never run" in caplog.text


def test_branches_that_were_drawn_out_of_order_keep_their_versions():
    turns = [Rollout(Prompt(torch.ones(1)), torch.ones(1).long(), weight_version=version) for version in (1, 0, 1)]
    joined = end_to_end(turns[0].prompt, turns)
    assert (joined.weight_version, joined.token_versions.tolist()) == (0, [1, 0, 1])


@pytest.mark.slow
def test_pydantic_ai_runs_unchanged(play):
    call = FAMILIES["qwen3"].call
    script = [f"<think>\nHm.\n</think>\n\n{call}", call.replace('"a": 1', '"a": "x"'), "3"]
    rows = [agents.ROWS[0] | {"streams": streams} for streams in (False, True)]
    result = play(script, agent_of(programs.with_pydantic_ai), "qwen3", rows=rows)
    lines = toy.samples(result)
    assert [(line["turns"], line["rewards"]["turns"]) for line in lines] == [(3, 1)] * 4
    assert "Use the tool." in lines[0]["prompt"] and result.metrics[-1]["logp_diff_abs_mean"] < 2e-5


@pytest.mark.slow
def test_the_manuals_agent_scores_the_models_mistakes_too(play):
    exec(blocks("agent-programs.md", "python")[0], names := {})
    turns = [["multiply(1, 3)", "3"], ['multiply("x", 3)'] * 2]
    result = play(lambda step, row, episode, turn: turns[episode][turn], agent_of(names["agent"]))
    assert [line["rewards"]["turns"] for line in toy.samples(result)] == [1, 0] * 2


@pytest.mark.slow
def test_the_example_is_checked_trained_resumed_bit_for_bit_and_evaluated(run, tiny_llama, tmp_path):
    keys = [f"model.path={tiny_llama}", "environment.factory=null", "environment.schedule=fixed", "eval.max_rows=2"]
    keys += [f"environment.agent={ROOT / 'examples/locker_agent.py'}:agent", "rollout.prompts_per_step=1"]
    keys += ["environment.in_process=true", "scoring.in_process=true", "rollout.samples_per_prompt=2"]
    assert "⟦" in run("check", "agent-quickstart", *keys)
    for output, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        run("train", "agent-quickstart", *keys, f"steps={steps}", f"output={output}")
    whole, resumed = (toy.samples(SimpleNamespace(path=tmp_path / name), 2) for name in ("whole", "resumed"))
    assert whole == resumed and "boss(name: str)" in whole[0]["prompt"]
    assert "turns" in run("eval", "whole")
