"""What is particular to /v1/responses: Codex's kinds of tool, stored responses, and background mode."""

import json
import sqlite3
import stat

import pytest
from openai.types.responses import Response, ResponseItemList
from support.apis import TIDES, events, fold_responses, prompt_text, stream
from support.replay import call_text, replay
from support.server import wait_for

ROUTE = "/v1/responses"
PATCH = '== open\n+"figs"\n'
SCRIPT = {
    "[patch]": call_text("hermes", "apply_patch", {"input": PATCH}),
    "[space]": call_text("hermes", "sea__tides", {"harbour": "Marram"}),
    "[search]": call_text("hermes", "tool_search", {"harbour": "workers"}),
    "[hello]": "Hello there.",
}


@pytest.fixture(scope="module")
def server():
    with replay(SCRIPT, "--enable-control-routes") as running:
        yield running


@pytest.fixture
def paused(server):
    server.http.post("/pause?mode=keep").raise_for_status()
    yield server
    server.http.post("/resume").raise_for_status()


def only_item(server, prompt, tool):
    (item,) = fold_responses(stream(server, ROUTE, input=prompt, tools=[tool]))["output"]
    return item


def test_a_custom_tool_gets_raw_text(server):
    item = only_item(server, "[patch]", {"type": "custom", "name": "apply_patch"})
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", PATCH)


def test_a_cut_custom_call_has_no_input(server):
    tools = [{"type": "custom", "name": "apply_patch"}]
    (item,) = server.post(ROUTE, input="[patch]", tools=tools, max_output_tokens=58)["output"]
    assert (item["status"], item["input"]) == ("incomplete", "")


def test_a_namespaced_call_names_its_namespace_apart(server):
    item = only_item(
        server, "[space]", {"type": "namespace", "name": "sea", "tools": [{"type": "function", **TIDES}]}
    )
    assert (item["namespace"], item["name"]) == ("sea", "tides")


def test_a_tool_search_is_left_to_the_client(server):
    item = only_item(
        server, "[search]", {"type": "tool_search", "execution": "client", "parameters": TIDES["parameters"]}
    )
    assert (item["type"], item["execution"], item["arguments"]) == (
        "tool_search_call",
        "client",
        {"harbour": "workers"},
    )


def test_unknown_items_and_tools_do_not_end_a_conversation(server):
    items = [
        {"role": "user", "content": "[hello]"},
        {"type": "hologram", "id": 3},
        {"role": "user", "content": "Go on."},
    ]
    assert server.post(ROUTE, input=items, tools=[{"type": "teleport"}], novelty=1)["status"] == "completed"


def test_a_response_carries_on_from_earlier_ones(server):
    first = server.post(ROUTE, input="[hello] One.", instructions="Only for the first.")
    second = server.post(ROUTE, input="Two.", previous_response_id=first["id"])
    prompt = prompt_text(server, ROUTE, input="Three.", previous_response_id=second["id"])
    places = [
        prompt.index("One."),
        prompt.index("Hello there."),
        prompt.index("Two."),
        prompt.rindex("Hello there."),
    ]
    assert places == sorted(places) and "Only for the first." not in prompt
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    assert "Hello there." in prompt_text(server, ROUTE, input=[{"role": "user", "content": "Hi"}, reference])


def test_a_reference_needs_no_type_and_cannot_be_repeated(server):
    question = {"role": "user", "content": "[hello]"}
    reference = {"id": server.post(ROUTE, input=[question])["output"][0]["id"]}
    assert "Hello there." in prompt_text(server, ROUTE, input=[question, reference])
    reply = server.http.post(ROUTE, json={"input": [question, reference, reference]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input[2].id")


def test_input_may_be_left_out_after_an_earlier_response(server):
    first = server.post(ROUTE, input="[hello]")
    assert "Hello there." in prompt_text(server, ROUTE, previous_response_id=first["id"])


def test_a_choice_of_allowed_tools_finds_them_in_their_namespace(server):
    tools = [
        {"type": "namespace", "name": space, "tools": [{"type": "function", **TIDES}]}
        for space in ("sea", "bay")
    ]
    allowed = [{"type": "function", "namespace": "sea", "name": "tides"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    prompt = prompt_text(server, ROUTE, input="Hi", tools=tools, tool_choice=choice)
    assert "sea__tides" in prompt and "bay__tides" not in prompt


def test_a_response_repeats_its_settings_and_says_when_it_was_completed(server):
    settings = {"max_tool_calls": 3, "safety_identifier": "a", "metadata": {"b": "c"}}
    reply = server.post(ROUTE, input="[hello]", **settings)
    Response.model_validate(reply, strict=True)
    assert settings.items() <= reply.items() and reply["completed_at"] >= reply["created_at"]
    assert server.post(ROUTE, input="[hello]", max_output_tokens=1)["completed_at"] is None


def test_input_items_are_listed_in_full_and_in_pages(server):
    first = server.post(ROUTE, input="[hello]")
    items = [
        {"role": "assistant", "content": "One.", "id": "twice"},
        {"type": "function_call", "call_id": "a", "name": "tides", "arguments": "{}", "id": "twice"},
        {"type": "function_call_output", "call_id": "a", "output": "Six."},
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}, "Two."]},
    ]
    made = server.post(ROUTE, input=items, previous_response_id=first["id"])["id"]
    url = f"{ROUTE}/{made}/input_items"
    listed = ResponseItemList.model_validate(server.http.get(url + "?order=asc").json(), strict=True)
    texts = [item.content[-1].text for item in listed.data if item.type == "message"]
    assert texts == ["[hello]", "Hello there.", "One.", "Two."] and not listed.has_more
    ids = [item.id for item in listed.data]
    assert len(set(ids)) == 6 and ids[1] == first["output"][0]["id"]
    assert [item.id for item in server.openai.responses.input_items.list(made, limit=4)] == ids[::-1]


@pytest.mark.parametrize(
    "query",
    [
        "?stream=maybe",
        "?starting_after=-1",
        "?starting_after=99999999999",
        "/input_items?limit=101",
        "/input_items?order=up",
        "/input_items?after=none",
    ],
)
def test_a_bad_parameter_is_refused_by_name(server, query):
    reply = server.http.get(f"{ROUTE}/{server.post(ROUTE, input='[hello]')['id']}{query}")
    name, value = query.split("?")[1].split("=")
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, name) and value in error["message"]


def test_get_and_delete(server):
    made = fold_responses(stream(server, ROUTE, input="[hello]"))
    assert server.http.get(f"{ROUTE}/{made['id']}").json() == made
    assert server.http.post(f"{ROUTE}/{made['id']}/cancel").status_code == 400
    assert server.http.delete(f"{ROUTE}/{made['id']}").json()["deleted"] is True
    assert server.http.get(f"{ROUTE}/{made['id']}").status_code == 404
    lost = server.http.post(ROUTE, json={"input": "[hello]", "previous_response_id": made["id"]})
    assert (lost.status_code, lost.json()["error"]["param"]) == (404, "previous_response_id")
    unstored = server.post(ROUTE, input="[hello]", store=False)
    assert server.http.get(f"{ROUTE}/{unstored['id']}").status_code == 404


def test_raw_messages_hold_the_prompt_and_the_output(server):
    reply = server.post(ROUTE, input="[hello]", enable_response_messages=True)
    (prompt,), (output,) = reply["input_messages"], reply["output_messages"]
    assert prompt["message"] == prompt_text(server, ROUTE, input="[hello]")
    assert (output["message"], len(output["tokens"])) == (
        "Hello there.<|im_end|>",
        reply["usage"]["output_tokens"],
    )


def test_a_background_response_runs_on_with_no_client_and_can_be_followed(paused):
    made = paused.post(ROUTE, input="[hello]", background=True)
    url = f"{ROUTE}/{made['id']}"
    assert paused.http.get(url).json()["status"] == "queued"
    with paused.http.stream("GET", url + "?stream=true&starting_after=0") as follower:
        paused.http.post("/resume")
        followed = events(follower.read().decode())
    assert [event["sequence_number"] for event in followed] == list(range(1, len(followed) + 1))
    assert followed[-1]["response"] == paused.http.get(url).json()
    assert paused.openai.responses.retrieve(made["id"]).output_text == "Hello there."
    assert events(paused.http.get(url + "?stream=true").text)[-1]["response"] == followed[-1]["response"]


def test_a_background_response_can_be_cancelled(paused):
    url = f"{ROUTE}/{paused.post(ROUTE, input='[hello]', background=True)['id']}"
    assert [paused.http.post(url + "/cancel").json()["status"] for _ in range(2)] == ["cancelled"] * 2
    wait_for(lambda: paused.http.get("/load").json()["server_load"] == 0)


def test_responses_outlive_a_kill(tmp_path):
    store = tmp_path / "responses.db"
    with replay(SCRIPT, "--response-store", store, "--enable-control-routes") as server:
        made = server.post(ROUTE, input="[hello] Remember pears.")
        server.http.post("/pause?mode=keep")
        unfinished = server.post(ROUTE, input="[hello]", background=True)
    assert stat.S_IMODE(store.stat().st_mode) == 0o600
    with replay(SCRIPT, "--response-store", store) as server:
        assert server.http.get(f"{ROUTE}/{made['id']}").json() == made
        assert "Remember pears." in prompt_text(server, ROUTE, input="What?", previous_response_id=made["id"])
        assert server.http.get(f"{ROUTE}/{unfinished['id']}").json()["status"] == "failed"


def test_the_store_is_bounded_by_size_and_age(tmp_path):
    store = tmp_path / "responses.db"
    with replay(
        SCRIPT,
        "--response-store",
        store,
        "--response-store-max-bytes",
        "100K",
        "--response-store-max-age",
        600,
    ) as server:
        ids = [server.post(ROUTE, input="[hello]" + "x" * 20000)["id"] for _ in range(8)]
        found = [server.http.get(f"{ROUTE}/{name}").status_code for name in ids]
        assert found == sorted(found, reverse=True) and (found[0], found[-2]) == (404, 200)
        with sqlite3.connect(store) as database:
            database.execute("UPDATE responses SET stored = stored - 601 WHERE id = ?", (ids[-2],))
        assert [server.http.get(f"{ROUTE}/{name}").status_code for name in ids[-2:]] == [404, 200]


def test_one_large_response_does_not_empty_the_store():
    with replay(SCRIPT, "--response-store-max-bytes", "100K", "--max-model-len", "1m") as server:
        small = server.post(ROUTE, input="[hello]")
        large = server.post(ROUTE, input="[hello]" + "x" * 200_000)
        assert large["status"] == "completed" and f"{large['id']} was not stored" in server.log()
        assert [server.http.get(f"{ROUTE}/{made['id']}").status_code for made in (small, large)] == [200, 404]
        refusal = server.http.post(ROUTE, json={"input": "[hello]" + "x" * 200_000, "background": True})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "input")


def test_background_responses_count_against_the_queue():
    with replay(SCRIPT, "--max-num-queued-reqs", 2, "--enable-control-routes") as server:
        server.http.post("/pause?mode=keep")
        replies = [server.http.post(ROUTE, json={"input": "[hello]", "background": True}) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [200, 200, 429]


def test_a_long_background_stream_comes_whole():
    text = "tide " * 4000
    with replay([text], "--max-model-len", "1m") as server:
        made = fold_responses(stream(server, ROUTE, input="Hi", background=True))
    assert made["output"][0]["content"][0]["text"].strip() == text.strip()


VERSION_1 = """
CREATE TABLE responses (
  id TEXT PRIMARY KEY, stored INTEGER NOT NULL, response TEXT NOT NULL, input TEXT NOT NULL);
CREATE INDEX responses_by_age ON responses (stored);
INSERT INTO responses VALUES ('resp_1', unixepoch(),
  '{"id":"resp_1","status":"completed",
    "output":[{"id":"msg_1_0","role":"assistant","content":"Old answer."}]}',
  '[{"type":"message","role":"user","content":"Old question."}]');
PRAGMA user_version = 1;
"""


def test_a_store_of_version_1_opens(tmp_path):
    sqlite3.connect(tmp_path / "old.db").executescript(VERSION_1).connection.close()
    with replay(SCRIPT, "--response-store", tmp_path / "old.db") as server:
        prompt = prompt_text(server, ROUTE, input="New.", previous_response_id="resp_1")
    assert prompt.index("Old question.") < prompt.index("Old answer.") < prompt.index("New.")


def test_a_store_of_a_later_version_is_left_alone_and_requests_still_succeed(tmp_path):
    store = tmp_path / "new.db"
    sqlite3.connect(store).executescript("PRAGMA user_version = 99").connection.close()
    before = store.read_bytes()
    with replay(SCRIPT, "--response-store", store) as server:
        made = server.post(ROUTE, input="[hello]")
        assert made["status"] == "completed" and "has version 99" in server.log()
        refusal = server.http.get(f"{ROUTE}/{made['id']}")
        assert refusal.status_code == 500 and str(tmp_path) not in json.dumps(refusal.json())
    assert store.read_bytes() == before
