"""`AsyncLLM`: a model that streams under asyncio."""

import itertools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import _core
from ._bridge import forward_log, naming
from ._engine import Engine
from ._requests import GenerateRequest, PoolingRequest, Request, pooling_fields, pooling_output
from .engine_args import EngineArgs
from .inputs import LoRARequest, PromptType, prompt_fields, prompt_text, tokenization_fields
from .metrics import Metric, read_metrics
from .outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from .sampling_params import PoolingParams, RequestOutputKind, SamplingParams
from .tokenizer import Tokenizer

# Importing asyncio would double the time of `import sluice`, so the methods do it.
if TYPE_CHECKING:
    import asyncio


@dataclass
class _OpenRequest:
    loop: "asyncio.AbstractEventLoop"
    changed: "asyncio.Event"
    aborted: bool = False

    async def wait(self) -> None:
        await self.changed.wait()
        self.changed.clear()


@dataclass
class _Listener:
    """One descriptor wakes all of an event loop's requests."""

    ready: _core.ReadyList = field(default_factory=_core.ReadyList)
    requests: dict[int, _OpenRequest] = field(default_factory=dict)

    def wake(self) -> None:
        forward_log()
        for key in self.ready.take():
            if key in self.requests:
                self.requests[key].changed.set()


class AsyncLLM:
    """Takes the arguments of `LLM`. Concurrent requests are batched together."""

    def __init__(self, model: str | os.PathLike[str], **engine_arguments: Any) -> None:
        self._engine = Engine({"model": model, **engine_arguments})
        self._keys = itertools.count()
        self._listeners: dict[asyncio.AbstractEventLoop, _Listener] = {}
        self._open: dict[str, _OpenRequest] = {}
        self.model_config = self._engine.model_config

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLM":
        return cls(**vars(engine_args))

    @asynccontextmanager
    async def _running(self, request_id: str, request: Request[Any]) -> AsyncIterator[_OpenRequest]:
        import asyncio

        if request_id in self._open:
            raise ValueError(f"request_id {request_id!r} belongs to a request that is still running")
        loop, key = asyncio.get_running_loop(), next(self._keys)
        if loop not in self._listeners:
            self._listeners[loop] = _Listener()
            loop.add_reader(self._listeners[loop].ready.fileno(), self._listeners[loop].wake)
        listener = self._listeners[loop]
        self._open[request_id] = listener.requests[key] = _OpenRequest(loop, asyncio.Event())
        starting = loop.run_in_executor(None, request.start, listener.ready, key)  # tokenizing takes a while
        try:
            with naming():
                await asyncio.shield(starting)
            yield listener.requests[key]
        finally:
            if starting.done():
                request.close()
            else:
                starting.add_done_callback(lambda _: request.close())
            del self._open[request_id], listener.requests[key]
            if not listener.requests:
                loop.remove_reader(self._listeners.pop(loop).ready.fileno())

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` asks. Cancelling or closing it aborts."""
        self._engine.check_task("generate", "generate")
        kind = sampling_params.output_kind
        fields = prompt_fields(prompt) | tokenization_fields(tokenization_kwargs) | {"priority": priority}
        streamed = kind != RequestOutputKind.FINAL_ONLY
        request = GenerateRequest(
            self._engine,
            request_id,
            prompt_text(prompt),
            fields,
            sampling_params.clone(),
            lora_request,
            streamed,
        )
        async with self._running(request_id, request) as state:
            while True:
                await state.wait()
                if request.update() or state.aborted:
                    break
                if streamed:
                    output = request.take_delta() if kind == RequestOutputKind.DELTA else request.result()
                    if any(choice.token_ids or choice.text or choice.finished() for choice in output.outputs):
                        yield output
        # The request is closed first, since a caller may stop reading at the last output.
        request.abort()
        yield request.take_delta() if kind == RequestOutputKind.DELTA else request.result()

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields one output for `pooling_params.task`, or none if it is aborted."""
        task = pooling_params.task or ("classify" if "classify" in self._engine.info.tasks else "embed")
        self._engine.check_task(task, "encode")
        fields = prompt_fields(prompt) | tokenization_fields(tokenization_kwargs) | {"priority": priority}
        request = PoolingRequest(
            self._engine,
            task,
            pooling_fields(fields, pooling_params),
            lambda _, values, width, ids: PoolingRequestOutput(
                request_id, pooling_output(task, values, width), ids
            ),
        )
        async with self._running(request_id, request) as state:
            await state.wait()
            outputs = [] if state.aborted else request.result()
        for output in outputs:
            yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends those requests, with the finish reason "abort". An id that has finished is passed over."""
        for name in [request_id] if isinstance(request_id, str) else list(request_id):
            if state := self._open.get(name):
                state.aborted = True
                state.loop.call_soon_threadsafe(state.changed.set)

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_metrics(self) -> list[Metric]:
        return read_metrics(self._engine.model.scrape_metrics())

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    async def reset_prefix_cache(self) -> bool:
        import asyncio

        await asyncio.to_thread(self._engine.model.reset_prefix_cache)
        return True

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`."""
        import asyncio

        await asyncio.to_thread(self._engine.sleep, level)

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        import asyncio

        await asyncio.to_thread(self._engine.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def shutdown(self) -> None:
        """Aborts open requests, and frees the model."""
        self._engine.sleep(2)
