"""Spans reach collectors made from OpenTelemetry's own protocol package, over gRPC and over HTTP."""

import contextlib
import http.server
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from support.apis import APIS, ROUTES, request_body
from support.replay import replay
from support.server import free_port, run, wait_for

CHAT = "/v1/chat/completions"
HELLO = request_body("chat", "Hi")
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.names, self.refuses = [], set(), False

    def take(self, request):
        for resource in request.resource_spans:
            self.names.add(attributes(resource.resource)["service.name"])
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]

    def Export(self, request, context):
        if self.refuses:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        self.headers = dict(context.invocation_metadata())
        self.take(request)
        return messages.ExportTraceServiceResponse()


def attributes(owner):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in owner.attributes}


@pytest.fixture
def collector():
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, server)
    collector.flags = [
        "--otlp-traces-endpoint",
        f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
    ]
    server.start()
    yield collector
    server.stop(None)


def test_a_span_joins_the_callers_trace(collector):
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b", "x-request-id": b"mine\xff"}
    with replay(["Hello."], *collector.flags) as server:
        before = time.time_ns()
        body = {**HELLO, "temperature": 0.5, "top_p": 0.25, "max_tokens": 20}
        usage = server.http.post(CHAT, json=body, headers=headers).json()["usage"]
        after = time.time_ns()
        wait_for(lambda: collector.spans)
        assert "dropped" not in server.log()
    (span,) = collector.spans
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE, PARENT, "a=b")
    assert (span.name, span.kind, collector.names) == ("llm_request", span.SPAN_KIND_SERVER, {"sluice"})
    assert before <= span.start_time_unix_nano < span.end_time_unix_nano <= after
    expected = {
        "request.id": "mine\ufffd",
        "request.max_tokens": 20,
        "request.n": 1,
        "request.temperature": 0.5,
        "request.top_p": 0.25,
        "usage.prompt_tokens": usage["prompt_tokens"],
        "usage.completion_tokens": usage["completion_tokens"],
        "latency.e2e": pytest.approx((span.end_time_unix_nano - span.start_time_unix_nano) / 1e9, abs=1e-6),
    }
    assert {key: attributes(span)[f"gen_ai.{key}"] for key in expected} == expected


def test_every_api_is_traced_unless_the_caller_is_not_and_the_last_spans_go_out_at_shutdown(collector):
    malformed = ["nonsense", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE[:-1]}z-{PARENT}-01"]
    with replay(["Hello."], *collector.flags) as server:
        server.http.post(CHAT, json=HELLO, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        for api, parent in zip(APIS, malformed, strict=True):
            server.http.post(ROUTES[api], json=request_body(api, "Hi"), headers={"traceparent": parent})
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert [span.parent_span_id for span in collector.spans] == [b""] * 3
    assert len({span.trace_id for span in collector.spans}) == 3


def test_spans_go_over_http_when_the_variable_says_so():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf"):
                collector.take(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    variables = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_SERVICE_NAME": "harbour"}
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{receiver.server_port}/v1/traces"
        with replay(["Hello."], "--otlp-traces-endpoint", url, env=variables) as server:
            server.post(CHAT, **HELLO)
            wait_for(lambda: collector.spans)
    assert collector.names == {"harbour"}


def test_a_failing_collector_logs_a_warning_and_fails_no_request(collector):
    collector.refuses = True
    for endpoint, words in ((collector.flags[1], "status 8: full"), (f"127.0.0.1:{free_port()}", "connect")):
        with replay(["Hello."], "--otlp-traces-endpoint", endpoint) as server:
            server.post(CHAT, **HELLO)
            wait_for(lambda: "traces are dropped" in server.log())
            assert words in server.log()
            assert server.post(CHAT, **HELLO)["choices"][0]["message"]["content"] == "Hello."


def test_a_collector_that_never_ends_its_answer_is_given_up():
    class Endless(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(200)
            self.end_headers()
            with contextlib.suppress(OSError):
                while True:
                    self.wfile.write(bytes(100))
                    time.sleep(0.1)

    with http.server.HTTPServer(("127.0.0.1", 0), Endless) as host:
        threading.Thread(target=host.handle_request, daemon=True).start()
        flags = ["--otlp-traces-endpoint", f"http://127.0.0.1:{host.server_port}/v1/traces"]
        with replay(
            ["Hello."], *flags, env={"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
        ) as server:
            server.post(CHAT, **HELLO)
            wait_for(lambda: "traces are dropped" in server.log())


def test_a_bad_endpoint_is_refused_before_the_model_is_touched():
    result = run("serve", "some/model", "--port", 0, "--otlp-traces-endpoint", "ftp://x")
    assert result.returncode == 2 and "--otlp-traces-endpoint must be" in result.stderr


def test_the_collector_gets_the_headers_of_the_environment(collector):
    with replay(
        ["Hello."], *collector.flags, env={"OTEL_EXPORTER_OTLP_HEADERS": "Api-Key=a%20b=, team = x"}
    ) as server:
        server.post(CHAT, **HELLO)
        wait_for(lambda: collector.spans)
    assert (collector.headers["api-key"], collector.headers["team"]) == ("a b=", "x")
