"""The agents that the tests train. Each worker imports this file, so it imports no torch."""

import json

from tools.arithmetic import calculator


def said(client, *texts, **options):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return client.chat.completions.create(model="any", messages=turns, **options).choices[0].message.content


def paid(*texts):
    return sum(map(ord, "".join(texts))) % 7 / 7


def chatty(row, client):
    """It has a dialogue, and asks something else in between. Some attempts fail, and some call more than others."""
    first = said(client, row["question"], temperature=0)
    if paid(first) == 0:
        raise KeyError("unlucky")
    aside = said(client, "Name a colour.", max_tokens=3) if paid(first) > 0.5 else ""
    return {"first": paid(first), "rest": paid(aside, said(client, row["question"], first, "Go on."))}


def with_calculator(row, client, model, tools):
    """It does what `tools: [calculator]` does, and writes each call's JSON anew."""
    messages = row["prompt"]
    while True:
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return None
        messages.append(reply.model_dump())
        for call in messages[-1]["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            call["function"]["arguments"] = json.dumps(arguments, indent=3)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": calculator(**arguments)})


def raises_at_once():
    raise OSError("no database")


def raises_after_a_call(client):
    return {}[said(client, "Hello.")]


def looking(client, url):
    part = {"type": "image_url", "image_url": {"url": url}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
    messages += [client.chat.completions.create(model="any", messages=messages).choices[0].message, messages[0]]
    client.chat.completions.create(model="any", messages=messages)
