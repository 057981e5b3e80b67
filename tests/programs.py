"""Agent programs, as users write them. Workers import this file, so it imports little."""

import json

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
