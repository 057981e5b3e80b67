"""Agent programs, as users write them. Workers import this file, so it imports little."""

import asyncio
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "integer", "description": "The second."},
            },
            "required": ["a", "b"],
        },
        "return": {"type": "integer"},
    },
}


def client_of(base_url, api_key, **options):
    import openai

    # Without certificates, whose loading takes longer than a tiny model's episode.
    own = openai.DefaultHttpxClient(verify=False)
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=own, **options)


def user(text):
    return {"role": "user", "content": text}


def adds(row, base_url, api_key):
    """The usual loop around tools."""
    client, messages = client_of(base_url, api_key), row["messages"]
    while True:
        said = client.chat.completions.create(model="any", messages=messages, tools=[ADD]).choices[0].message
        if not said.tool_calls:
            return float(said.content == row["answer"])
        messages.append(said)
        for call in said.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


def wanders(row, base_url, api_key):
    """Takes one of two turns, asks two others at once, goes back, cuts a turn short, and rewrites it."""
    client = client_of(base_url, api_key)

    def ask(*messages, **options):
        choices = client.chat.completions.create(model="any", messages=list(messages), **options).choices
        return [{"role": "assistant", "content": choice.message.content} for choice in choices]

    opening = [*row["messages"], ask(*row["messages"], n=2)[0]]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda text: ask(user(text)), ["Help me.", "Help me too."]))
    ask(*opening, user("Go on."))
    other = [*opening, user(row.get("aside", "No, think again."))]
    other += [*ask(*other), user("More.")]
    (cut,) = ask(*other, stop=list("aeiou0123456789"))
    (last,) = ask(*other, {"role": "assistant", "content": f"In short: {cut['content']}"}, user("And?"))
    return len(last["content"]) / 10


def goes_back(row, base_url, api_key):
    opening = [*row["messages"], {"role": "assistant", "content": post(base_url, api_key, row["question"])}]
    return sum(len(post(base_url, api_key, text, opening)) for text in ("Go on.", "Think again."))


def post(base_url, api_key, text="Hello.", before=()):
    """One turn, without a library that a worker would take long to import."""
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    body = json.dumps({"messages": [*before, user(text)]}).encode()
    with urlopen(Request(f"{base_url}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def behaves(row, base_url, api_key):
    """As its row says. The reward tells its process."""
    how = row["question"]
    if how != "never asks":
        post(base_url, api_key)
    if how == "meets":
        _meeting.wait(30)
    elif how == "raises":
        raise KeyError("no such thing")
    elif how == "exits":
        sys.exit(3)
    elif how == "crashes":
        os._exit(3)
    elif how == "sleeps":
        time.sleep(600)
    elif how == "awaits":
        return asyncio.sleep(600)
    elif how == "spins":
        while True:
            time.sleep(0.01)
    return os.getpid()


_meeting = threading.Barrier(6)


async def with_pydantic_ai(row, base_url, api_key):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("policy", provider=OpenAIProvider(base_url=base_url, api_key=api_key))
    agent = Agent(model, instructions="Use the tool.")

    @agent.tool_plain
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    async with agent:
        if not row["streams"]:
            return (await agent.run(row["question"])).output == row["answer"]
        async with agent.run_stream(row["question"]) as result:
            return await result.get_output() == row["answer"]
