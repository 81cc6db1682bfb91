"""Each agent runs the call that the model makes, sends its result back, and shows the answer."""

import json

import pytest
from support.replay import DIALECTS, answer_text, call_text, thought_text

TASK = "What is in notes.txt?"
SECRET = "quince-7731"
ANSWER = "The notes name one fruit."
COMMANDS = {
    "claude": ["-p", TASK, "--allowedTools", "Read"],
    "codex": ["exec", "--skip-git-repo-check", TASK],
    "opencode": ["run", "--title", "notes", TASK],
}


def script(dialect, tool, arguments, result=SECRET):
    """The answer comes only to a prompt that holds the tool's result."""
    thought = thought_text(dialect, "I will look.")
    return [
        {"match": TASK, "raw": thought + call_text(dialect, tool, arguments)},
        {"match": result, "raw": thought_text(dialect, "Now I know.") + answer_text(dialect, ANSWER)},
    ]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("client", COMMANDS)
def test_a_tool_loop(run_agent, project, client, dialect):
    notes = project / "notes.txt"
    notes.write_text(SECRET + "\n")
    tool, arguments = {
        "claude": ("Read", {"file_path": str(notes)}),
        "codex": ("exec_command", {"cmd": "cat notes.txt"}),
        "opencode": ("read", {"filePath": str(notes)}),
    }[client]
    output, record = run_agent(dialect, script(dialect, tool, arguments), client, *COMMANDS[client])
    assert output.strip() == ANSWER
    assert len(record) == 2 and "I will look." in json.dumps(record[1]["body"])


def test_codex_applies_a_patch_through_its_custom_tool(run_agent, project):
    patch = f"*** Begin Patch\n*** Add File: notes.txt\n+{SECRET}\n*** End Patch\n"
    lines = script("hermes", "apply_patch", {"input": patch}, result="Success")
    command = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    output, _ = run_agent("hermes", lines, "codex", *command, model="gpt-5.5")
    assert (output.strip(), (project / "notes.txt").read_text()) == (ANSWER, SECRET + "\n")


def test_codex_runs_a_namespaced_tool(run_agent):
    lines = script("hermes", "goals__get_goal", {}, result='"goal":null')
    output, _ = run_agent("hermes", lines, "codex", *COMMANDS["codex"])
    assert output.strip() == ANSWER


def test_codex_runs_a_tool_that_an_input_item_offered(run_agent):
    lines = script("hermes", "exec", {"input": "text(7000 + 731)"}, result="7731")
    output, _ = run_agent("hermes", lines, "codex", *COMMANDS["codex"], model="gpt-6.2-sol")
    assert output.strip() == ANSWER
