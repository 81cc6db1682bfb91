"""/openapi.json is accurate: what it calls invalid is refused, and every reply is as it says."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import jsonschema_rs
import pytest
import schemathesis
from conftest import download
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from support.apis import APIS, ROUTES, TIDES, request_body
from support.replay import call_text, replay, thought_text
from support.server import GPT2_CHAT, ROOT, Server, serve
from support.voices import WHISPER, encoded, speak

# positive_data_acceptance is left out, as a schema cannot hold the rules that span fields or depend on the
# model: one format at a time, a chosen tool that exists, token ids within the vocabulary. The test of each
# field's bounds takes its place.
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
    checks.negative_data_rejection,
]
SCRIPT = [thought_text("hermes", "Hm.") + "Looking." + call_text("hermes", "tides", {"harbour": "Marram"})]
# A generated adapter's name must not be looked for on the hub. Fetching images and tool servers are off.
OFFLINE = {"HF_HUB_OFFLINE": "1"}
# The routes that are tried on each server, its model and its flags. Routes that reuse a schema are left out.
MODELS = {
    "writer": ["(?!.*(/render|input_tokens|infill|invocations)).*"],
    "embedder": ["/v1/embeddings|/v2/embed|/pooling", "sentence-transformers/all-MiniLM-L6-v2"],
    "reranker": ["/classify|/score|/rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"],
    "listener": ["/v1/audio/.*", WHISPER],
    "adapted": [".*_adapter", *GPT2_CHAT, "--enable-lora", "--enable-lora-routes"],
}
ODD_VALUES = [True, 0.5, "odd", [0.5], {"type": 1}]


@dataclass
class Deployment:
    server: Server
    tried: str

    def __post_init__(self):
        self.document = self.server.http.get("/openapi.json").raise_for_status().json()
        self.api = schemathesis.openapi.from_dict(self.document)
        self.api.config.update(base_url=self.server.url)

    def json_body(self, path):
        content = self.document["paths"][path].get("post", {}).get("requestBody", {}).get("content", {})
        return content.get("application/json", {})

    def validator(self, path):
        schema = {**self.json_body(path)["schema"], "components": self.document["components"]}
        return jsonschema_rs.Draft202012Validator(schema)

    def fields(self, schema):
        """The schema of each member of an object, wherever it is declared."""
        if "$ref" in schema:
            schema = self.document["components"]["schemas"][schema["$ref"].split("/")[-1]]
        found = dict(schema.get("properties", {}))
        for part in schema.get("allOf", []) + schema.get("anyOf", []):
            found |= self.fields(part)
        return found

    def examples(self):
        for path in self.document["paths"]:
            if "example" in (body := self.json_body(path)) and re.fullmatch(self.tried, path):
                yield path, body["example"], self.fields(body["schema"])

    def status(self, path, body):
        return self.server.http.post(path, json=body).status_code

    def check(self, method, path, **parts):
        return self.api[path][method].Case(**parts).call_and_validate(checks=CHECKS).status_code


@pytest.fixture(scope="module")
def sites():
    with contextlib.ExitStack() as stack:
        started = {}
        for kind, (tried, *model) in MODELS.items():
            running = (
                serve(download(model[0]), "--any-model-name", *model[1:], env=OFFLINE)
                if model
                else replay(SCRIPT, "--any-model-name", "--enable-control-routes", env=OFFLINE)
            )
            started[kind] = Deployment(stack.enter_context(running), tried)
        yield started


@pytest.fixture(params=MODELS)
def site(request, sites):
    return sites[request.param]


@pytest.fixture
def writer(sites):
    return sites["writer"]


def test_the_document_is_valid_openapi(writer):
    writer.api.validate()


def test_a_route_has_a_schema_if_and_only_if_it_reads_a_body(site):
    for path, methods in site.document["paths"].items():
        for method, operation in methods.items():
            reply = site.server.http.request(method, path, content=b"{")
            reads_body = reply.status_code == 400 and re.search("not valid JSON|multipart", reply.text)
            content = operation.get("requestBody", {}).get("content", {})
            assert bool(reads_body) == any(media["schema"] for media in content.values()), path
    site.server.http.post("/resume")


def test_every_field_that_is_read_from_a_body_is_in_a_schema(sites):
    known = {name for site in sites.values() for _, _, fields in site.examples() for name in fields}
    known |= set(sites["writer"].fields({"$ref": "InfillRequest"}))  # none of the models can fill in
    source = "".join(file.read_text() for file in (ROOT / "src" / "api").glob("*.cpp"))
    read = set(re.findall(r'\bbody\["(\w+)"\]', source))
    assert len(read) > 80 and read <= known


def test_each_field_is_refused_when_it_breaks_its_schema(site):
    for path, example, fields in site.examples():
        validator = site.validator(path)
        for name, schema in fields.items():
            beyond = [schema[key] + step for key, step in [("minimum", -1), ("maximum", 1)] if key in schema]
            beyond += ["x" * (schema["maxLength"] + 1)] if "maxLength" in schema else []
            for value in ODD_VALUES + beyond:
                body = {**example, name: value}
                assert validator.is_valid(body) or site.status(path, body) == 400, (path, name, value)


def test_each_fields_own_bounds_and_null_are_accepted(site):
    # A description tells of a further rule; these others depend on the model or on a second field.
    bounded_elsewhere = {"min_tokens", "truncate_prompt_tokens", "dimensions"}
    for path, example, fields in site.examples():
        for name, schema in fields.items():
            free = "description" not in schema and name not in bounded_elsewhere
            bounds = [schema[key] for key in ("minimum", "maximum") if key in schema and free]
            for value in bounds if name in example else [None, *bounds]:
                assert site.status(path, {**example, name: value}) == 200, (path, name, value)


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list) and key not in ("parameters", "input_schema", "schema"):
            yield from places(child)


def test_what_agents_send_is_valid_and_is_refused_once_damage_makes_it_invalid(writer):
    for case in sorted((Path(__file__).parent / "cases" / "requests").glob("*.json")):
        request = json.loads(case.read_text())
        path, body = request["path"].split("?")[0], request["body"]
        validator = writer.validator(path)
        validator.validate(body)
        for parent, key in list(places(body)):
            sound = parent[key]
            for odd in (None, 7):
                parent[key] = odd
                assert validator.is_valid(body) or writer.status(path, body) == 400, (case.name, key, odd)
            parent[key] = sound


@pytest.mark.parametrize("streamed", [False, True])
def test_full_replies_are_as_the_document_says(writer, streamed):
    extras = {"prompt_logprobs": 0, "return_token_ids": True, "stream_options": {"include_usage": True}}
    bodies = [(ROUTES[api], request_body(api, "Hi", [TIDES], limit)) for api in APIS for limit in (40, 999)]
    bodies += [
        (ROUTES["chat"], request_body("chat", "Hi") | extras | {"logprobs": True, "top_logprobs": 1}),
        ("/v1/completions", {"prompt": "Hi", "echo": True, "logprobs": 1} | extras),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"logprobs": 1}}),
        (ROUTES["responses"], {"input": "Hi", "tools": [{"type": "custom", "name": "tides"}]}),
    ]
    for path, body in bodies:
        assert writer.check("POST", path, body=body | {"stream": streamed}) == 200


def test_each_example_is_answered_as_the_document_says(site):
    for path in site.document["paths"]:
        if "example" in site.json_body(path):
            assert site.check("POST", path, body=site.json_body(path)["example"]) == 200


def test_stored_responses_are_as_the_document_says(writer):
    stored = {
        "path_parameters": {"id": writer.server.post("/v1/responses", input="Hi", background=True)["id"]}
    }
    assert writer.check("GET", "/v1/responses/{id}", **stored, query={"stream": "true"}) == 200
    assert writer.check("GET", "/v1/responses/{id}/input_items", **stored) == 200
    assert writer.check("POST", "/v1/responses/{id}/cancel", **stored) == 200
    assert writer.check("DELETE", "/v1/responses/{id}", **stored) == 200


def test_speech_is_as_the_document_says_and_refuses_what_it_would_ignore(sites):
    site, sound = sites["listener"], encoded(speak("High water."))
    route = "/v1/audio/transcriptions"
    for fields in [{"response_format": "verbose_json"}, {"stream": "true"}]:
        assert (
            site.check("POST", route, body={"file": sound, **fields}, media_type="multipart/form-data") == 200
        )
    for name in ("include", "keywords", "languages", "known_speaker_names"):
        reply = site.server.http.post(route, files={"file": sound}, data={name + "[]": "logprobs"})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)


def try_generated_requests(site, operation, mode, count):
    example = site.json_body(operation.path).get("example")
    validator = example and site.validator(operation.path)

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def attempt(case):
        case.call_and_validate(checks=CHECKS)
        # A body of many random fields is nearly always refused for one of them, so each is also tried alone.
        for name, value in case.body.items() if example and isinstance(case.body, dict) else []:
            body = {**example, name: value}
            status = site.check("POST", operation.path, body=body)
            assert validator.is_valid(body) or status in (400, 404), body

    attempt()


@pytest.mark.parametrize("count", [2, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", GenerationMode)
def test_generated_requests(site, mode, count):
    for operation in (result.ok() for result in site.api.get_all_operations()):
        can_be_wrong = bool(operation.body or operation.query)
        if re.fullmatch(site.tried, operation.path) and (can_be_wrong or mode == GenerationMode.POSITIVE):
            try_generated_requests(site, operation, mode, count)
            site.server.http.post("/resume")
