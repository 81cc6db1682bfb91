"""Puts OpenVINO GenAI behind as much of the OpenAI API as `sluice bench serve` uses.

Run it with a Python that has `openvino-genai`.
"""

import argparse
import itertools
import json
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


@dataclass
class Stream:
    # The engine's thread writes each piece itself: another would get no turn while a step holds the GIL.
    write: Callable[[str], None]
    generated: int = 0
    ended: threading.Event = field(default_factory=threading.Event)


class Pipeline:
    def __init__(self, model: str, threads: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 2
        scheduler.max_num_batched_tokens = 512
        properties = {"INFERENCE_NUM_THREADS": threads}
        self.engine = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self.tokenizer = self.engine.get_tokenizer()
        self.arrivals: queue.Queue[tuple[list[int], int, Stream]] = queue.Queue()
        threading.Thread(target=self.run, daemon=True).start()

    def run(self) -> None:
        running: list[tuple[Any, Stream]] = []
        numbers = itertools.count()
        while True:
            while not running or not self.arrivals.empty():
                prompt, length, stream = self.arrivals.get()
                config = genai.GenerationConfig(max_new_tokens=length, ignore_eos=True)
                tokens = openvino.Tensor(np.array([prompt], np.int64))
                running.append((self.engine.add_request(next(numbers), tokens, config), stream))
            self.engine.step()
            for handle, stream in list(running):
                while handle.can_read():
                    for output in handle.read().values():
                        stream.generated += len(output.generated_ids)
                        stream.write("x" * len(output.generated_ids))
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    stream.ended.set()
                    running.remove((handle, stream))


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    pipeline: Pipeline


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def begin(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def reply(self, body: object) -> None:
        self.begin("application/json")
        self.wfile.write(json.dumps(body).encode())

    def event(self, body: object) -> None:
        self.wfile.write(f"data: {json.dumps(body)}\n\n".encode())

    def do_GET(self) -> None:
        self.reply({"data": [{"id": "openvino"}]})

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pipeline = self.server.pipeline
        if self.path == "/tokenize":
            self.reply({"tokens": pipeline.tokenizer.encode(request["prompt"]).input_ids.data[0].tolist()})
            return
        self.begin("text/event-stream")
        stream = Stream(lambda text: self.event({"choices": [{"text": text}]}) if text else None)
        pipeline.arrivals.put((request["prompt"], request["max_tokens"], stream))
        stream.ended.wait()
        usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": stream.generated}
        self.event({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    pipeline = Pipeline(arguments.model, arguments.threads)
    server = Server((arguments.host, arguments.port), Handler)
    server.pipeline = pipeline
    server.serve_forever()


if __name__ == "__main__":
    main()
