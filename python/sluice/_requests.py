"""Requests to the engine, and how its outputs are folded into results."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from . import _core
from ._bridge import to_json
from ._engine import Engine
from .inputs import LoRARequest
from .outputs import CompletionOutput, FunctionCall, Logprob, PoolingOutput, RequestOutput, ToolCall
from .sampling_params import SamplingParams

Result_co = TypeVar("Result_co", covariant=True)


class Request(Protocol[Result_co]):
    """`start`, then `update` each time that `ready` gives its key, until that returns true."""

    sequences: int  # that it takes in the engine

    def start(self, ready: _core.ReadyList | None, key: int) -> None:
        """With no `ready`, it is only checked."""

    def update(self) -> bool: ...
    def result(self) -> Result_co: ...
    def close(self) -> None: ...


@dataclass(slots=True)
class _Choice:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cumulative_logprob: float = 0
    calls: list[ToolCall] = field(default_factory=list)
    open_call: ToolCall | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reported_finish: bool = False

    def apply(self, kind: str, *values: Any) -> None:
        if kind == "text":
            self.text.append(values[0])
        elif kind == "reasoning":
            self.reasoning.append(values[0])
        elif kind == "finished":
            self.finish_reason, self.stop_reason = values
        elif kind == "call":
            self.open_call = ToolCall(values[0], FunctionCall(values[1], ""))
        elif self.open_call is not None and kind == "arguments":
            self.open_call.function.arguments += values[0]
        elif self.open_call is not None:
            self.calls.append(self.open_call)


class GenerateRequest:
    def __init__(
        self,
        engine: Engine,
        request_id: str,
        prompt: str | None,
        fields: dict[str, Any],
        params: SamplingParams,
        lora_request: LoRARequest | None,
        streamed: bool = False,
    ) -> None:
        self._engine = engine
        self._request_id = request_id
        self._prompt = prompt
        self._is_chat = "messages" in fields
        if params.thinking_token_budget is not None and not self._is_chat:
            raise ValueError("thinking_token_budget needs chat(), since only that parses reasoning")
        self._body = to_json(params._fields() | fields)
        self._params = params
        self._lora_request = lora_request
        self._streamed = streamed
        self._generation: _core.Generation | None = None
        self._prompt_token_ids: list[int] = []
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._cached_tokens: int | None = None
        self._cache_creation_tokens: int | None = None
        self._choices: list[_Choice] = []
        self.sequences = 1

    def start(self, ready: _core.ReadyList | None, key: int) -> None:
        adapter = self._engine.adapter(self._lora_request)
        generation = self._engine.model.generate(self._body, adapter, self._streamed, ready, key)
        if ready is None:
            return
        self._generation = generation
        self.sequences = int(self._params.n)
        self._choices = [_Choice() for _ in range(self.sequences)]
        text, self._prompt_token_ids = generation.take_prompt()
        if self._is_chat:
            self._prompt = text

    def _by_token(self, scores: list[tuple[int, float, int, str]]) -> dict[int, Logprob]:
        decodes = self._params.detokenize
        return {token: Logprob(value, rank, text if decodes else None) for token, value, rank, text in scores}

    def update(self) -> bool:
        assert self._generation is not None
        for index, prompt, tokens, scores, events in self._generation.take():
            if prompt is not None and self._cached_tokens is None:
                self._cached_tokens, self._cache_creation_tokens, prompt_scores = prompt
                if self._params.prompt_logprobs is not None:
                    self._prompt_logprobs = [None, *map(self._by_token, prompt_scores[1:])]
            choice = self._choices[index]
            choice.token_ids += tokens
            for position in scores:
                choice.logprobs.append(self._by_token(position))
                choice.cumulative_logprob += position[0][1]
            for event in events:
                choice.apply(*event)
        return all(choice.finish_reason is not None for choice in self._choices)

    def _raw_text(self, choice: _Choice) -> str:
        """As in vLLM, the markers of reasoning and of tool calls stay, and what ended the output goes."""
        tokens, stop = choice.token_ids, choice.stop_reason
        keeps_stop = self._params.include_stop_str_in_output
        ends_in_stop_token = bool(tokens) and (
            tokens[-1] == stop or tokens[-1] in self._engine.stop_token_ids
        )
        if choice.finish_reason == "stop" and ends_in_stop_token and not keeps_stop:
            tokens = tokens[:-1]
        text = self._engine.tokenizer.decode(tokens, self._params.skip_special_tokens)
        if isinstance(stop, str) and stop in text:
            return text[: text.rindex(stop) + len(stop) * keeps_stop]
        return text

    def _output(self, index: int, choice: _Choice) -> CompletionOutput:
        text = "".join(choice.text)
        has_logprobs = self._params.logprobs is not None or bool(self._params.logprob_token_ids)
        return CompletionOutput(
            index,
            "" if not self._params.detokenize else self._raw_text(choice) if self._is_chat else text,
            choice.token_ids.copy(),
            choice.cumulative_logprob if has_logprobs else None,
            choice.logprobs.copy() if has_logprobs else None,
            choice.finish_reason,
            choice.stop_reason,
            self._lora_request,
            reasoning="".join(choice.reasoning) or None,
            content=text if self._is_chat else None,
            tool_calls=choice.calls,
        )

    def result(self) -> RequestOutput:
        return RequestOutput(
            self._request_id,
            self._prompt,
            self._prompt_token_ids,
            self._prompt_logprobs,
            [self._output(index, choice) for index, choice in enumerate(self._choices)],
            all(choice.finish_reason is not None for choice in self._choices),
            lora_request=self._lora_request,
            num_cached_tokens=self._cached_tokens,
            num_cache_creation_tokens=self._cache_creation_tokens,
        )

    def take_delta(self) -> RequestOutput:
        """Only what has come since the last call, for the choices that have any."""
        result = self.result()
        result.outputs = [
            output
            for output, choice in zip(result.outputs, self._choices, strict=True)
            if output.token_ids or output.text or output.finished() != choice.reported_finish
        ]
        self._prompt_logprobs = None
        for choice in self._choices:
            choice.text, choice.token_ids, choice.logprobs = [], [], []
            choice.reported_finish = choice.finish_reason is not None
        return result

    def abort(self) -> None:
        self.close()
        for choice in self._choices:
            choice.finish_reason = choice.finish_reason or "abort"

    def close(self) -> None:
        if self._generation is not None:
            self._generation.close()


class PoolingRequest(Request[list[Result_co]]):
    """`wrap` makes a result from an input's index, its numbers, the width of a row, and its tokens."""

    def __init__(
        self,
        engine: Engine,
        task: str,
        fields: dict[str, Any],
        wrap: Callable[[int, "array[float]", int, list[int]], Result_co],
    ) -> None:
        self._engine = engine
        self._task = task
        self._body = to_json(fields)
        self._wrap = wrap
        self._pooling: _core.Pooling | None = None
        self.sequences = 1

    def start(self, ready: _core.ReadyList | None, key: int) -> None:
        self._pooling = self._engine.model.pool(self._task, self._body, ready, key)
        self._prompts = self._pooling.prompts
        self.sequences = len(self._prompts)

    def update(self) -> bool:
        return True

    def result(self) -> list[Result_co]:
        assert self._pooling is not None
        width, rows = self._pooling.take()
        # An embedding model scores by cosine, so its query is a prompt too, after the documents.
        query = self._prompts[-1] if len(self._prompts) > len(rows) else []
        return [
            self._wrap(at, array("f", row), width, query + self._prompts[at]) for at, row in enumerate(rows)
        ]

    def close(self) -> None:
        if self._pooling is not None:
            self._pooling.close()


def pooling_output(task: str, values: "array[float]", width: int) -> PoolingOutput:
    import numpy as np

    data = np.array(values, dtype=np.float32)
    return PoolingOutput(data.reshape(-1, width) if task.startswith("token_") else data)


def pooling_fields(prompt_fields: dict[str, Any], params: Any) -> dict[str, Any]:
    fields = {"use_activation": params.use_activation, "dimensions": params.dimensions} | prompt_fields
    fields["input"] = [fields.pop("prompt")] if "prompt" in fields else [fields.pop("prompt_token_ids")]
    return fields
