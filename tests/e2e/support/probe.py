"""Drives `chat_probe`, which runs the chat layer with no model and no server.

Commands: `load` (folder, template, dialect), `describe`, `encode` (text), `template` (source, context), and,
each with messages, tools and switches: `render`, `harmony`, and `generate`. That feeds the reply `tokens` or
draws up to `max_tokens` at random from its masks, and may have a `schema` as its format.
"""

import json
import subprocess

from support.server import SLUICE


def function(name, parameters, description="A tool."):
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def calling(*calls, **fields):
    """An assistant message; each call is an id, a name and the arguments."""
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, name, arguments in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


class Probe:
    def __init__(self):
        self.process = subprocess.Popen(
            [SLUICE.parent / "chat_probe"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def __call__(self, command, **fields):
        print(json.dumps({"do": command, **fields}, default=str), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        assert "error" not in reply, reply["error"]
        return reply["result"]

    def generate(self, **fields):
        result = self("generate", **{"messages": [said("user", "Hi")], **fields})
        return result | {"summary": json.loads(result["summary"])}
