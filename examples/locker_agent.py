"""An agent program for the task `lockers`, written with the `openai` client. It knows nothing of training.

truestep train agent-quickstart environment.factory=null environment.agent=examples/locker_agent.py:agent
"""

import json

from openai import AsyncOpenAI


def describe(name: str, description: str) -> dict:
    person = {"type": "string", "description": "The person."}
    parameters = {"type": "object", "properties": {"name": person}, "required": ["name"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [describe("boss", "Gives a person's boss."), describe("locker", "Gives a person's locker number.")]


async def agent(row: dict, base_url: str, api_key: str) -> None:
    tables = {"boss": row["bosses"], "locker": row["lockers"]}
    messages = [{"role": "user", "content": row["question"]}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            completion = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            said = completion.choices[0].message
            if not said.tool_calls:
                return
            messages.append(said)
            for call in said.tool_calls:
                name = json.loads(call.function.arguments).get("name")
                found = tables.get(call.function.name, {}).get(str(name), "error")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(found)})
