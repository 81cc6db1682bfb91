"""`LLM`: a model that answers lists of prompts."""

import itertools
import numbers
import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from ._batch import UseTqdm, run_all
from ._engine import Engine
from ._requests import GenerateRequest, PoolingRequest, pooling_fields, pooling_output
from .engine_args import EngineArgs
from .inputs import (
    Conversation,
    LoRARequest,
    PromptType,
    as_list,
    for_each,
    prompt_fields,
    prompt_text,
    tokenization_fields,
    with_image_urls,
)
from .metrics import Metric, read_metrics
from .outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from .sampling_params import BeamSearchParams, PoolingParams, SamplingParams
from .tokenizer import Tokenizer

Result = TypeVar("Result")
Prompts = PromptType | Sequence[PromptType]
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None

# An embedding model computes a query once for each request, so a request takes many documents.
_DOCUMENTS_PER_REQUEST = 32


class LLM:
    """Loads `model`, which is a hub id, a folder or a GGUF file, into this process.

    The keywords are the flags of `sluice serve` with underscores, and so vLLM's. Each works, or is noted in
    the log as having no effect, or raises a ValueError that says what to do. Any thread may call any method.
    Ctrl-C cancels a call. The model is freed with the last reference to this object.
    """

    def __init__(self, model: str | os.PathLike[str], **engine_arguments: Any) -> None:
        self._engine = Engine({"model": model, **engine_arguments})
        self._request_ids = itertools.count()
        self.model_config = self._engine.model_config
        self.llm_engine = SimpleNamespace(model_config=self.model_config)
        self.supported_tasks = tuple(self._engine.info.tasks)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(engine_args))

    def __repr__(self) -> str:
        return f"LLM(model={self._engine.name!r})"

    def generate(
        self,
        prompts: Prompts,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, with no chat template. The prompts of one call are batched."""
        self._check_task("generate", "generate")
        shared = tokenization_fields(tokenization_kwargs)

        def read(prompt: Any) -> tuple[str | None, dict[str, Any]]:
            return prompt_text(prompt), prompt_fields(prompt) | shared

        return self._generate(
            "prompts", as_list(prompts), read, sampling_params, lora_request, priority, use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers a conversation in OpenAI's form, or each of a list of them.

        An image is an `image_url` or `image_pil` part. Beside its raw `text`, each output has the parsed
        `reasoning`, `content` and `tool_calls`.
        """
        self._check_task("generate", "chat")
        self._engine.check_chat_template(chat_template)
        if chat_template_content_format != "auto":
            raise ValueError("chat_template_content_format cannot change between calls: give it to LLM(...)")
        if isinstance(messages, str | Mapping) or not hasattr(messages, "__iter__"):
            raise ValueError(
                f"messages must be a list of messages, or a list of those, but is {messages!r:.80}"
            )
        items = list(messages)
        conversations = items if all(isinstance(item, list | tuple) for item in items) else [items]
        shared = tokenization_fields(tokenization_kwargs) | {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "tool_choice": tool_choice,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }

        def read(conversation: Any) -> tuple[None, dict[str, Any]]:
            return None, {"messages": with_image_urls(conversation)} | shared

        return self._generate(
            "conversations", conversations, read, sampling_params, lora_request, priority, use_tqdm
        )

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: UseTqdm = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations of each prompt. The engine limits concurrency itself."""
        self._check_task("generate", "beam_search")
        settings = vars(params).copy()
        search = {"use_beam_search": True, "length_penalty": settings.pop("length_penalty")}
        sampling = SamplingParams(n=settings.pop("beam_width"), logprobs=0, **settings)

        def read(prompt: Any) -> tuple[str | None, dict[str, Any]]:
            return prompt_text(prompt), prompt_fields(prompt) | search

        def sequence(result: RequestOutput, beam: CompletionOutput) -> BeamSearchSequence:
            tokens = result.prompt_token_ids + beam.token_ids
            text = self.get_tokenizer().decode(tokens, params.skip_special_tokens)
            return BeamSearchSequence(
                tokens,
                beam.logprobs or [],
                beam.cumulative_logprob or 0,
                text,
                beam.finish_reason,
                beam.stop_reason,
                beam.lora_request,
            )

        results = self._generate(
            "prompts", as_list(prompts), read, sampling, lora_request, priority, use_tqdm
        )
        return [BeamSearchOutput([sequence(result, beam) for beam in result.outputs]) for result in results]

    def _generate(
        self,
        argument: str,
        inputs: Sequence[Any],
        read: Callable[[Any], tuple[str | None, dict[str, Any]]],
        sampling_params: Any,
        lora_request: Any,
        priority: Any,
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        count, engine = len(inputs), self._engine
        params = for_each(
            sampling_params, count, "sampling_params", SamplingParams, self.get_default_sampling_params()
        )
        adapters = for_each(lora_request, count, "lora_request", LoRARequest, None)
        priorities = for_each(priority, count, "priority", numbers.Integral, None)  # type: ignore[type-abstract]
        ids = list(itertools.islice(self._request_ids, count))

        def make(index: int) -> GenerateRequest:
            text, fields = read(inputs[index])
            fields["priority"] = priorities[index]
            return GenerateRequest(engine, str(ids[index]), text, fields, params[index], adapters[index])

        return run_all(count, make, lambda index: f"{argument}[{index}]", engine.info.max_num_seqs, use_tqdm)

    def encode(
        self,
        prompts: Prompts,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """A NumPy array for each prompt. `pooling_task` is embed, classify, token_embed or token_classify."""
        task = pooling_task or getattr(pooling_params, "task", None) or self.supported_tasks[0]
        if task in ("generate", "transcription", "score"):
            task = "embed"

        def wrap(
            name: str, values: "array[float]", width: int, ids: list[int]
        ) -> PoolingRequestOutput[PoolingOutput]:
            return PoolingRequestOutput(name, pooling_output(task, values, width), ids)

        return self._pool("encode", task, prompts, pooling_params, tokenization_kwargs, use_tqdm, wrap)

    def embed(
        self,
        prompts: Prompts,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, in `outputs.embedding`."""

        def wrap(name: str, values: "array[float]", _: int, ids: list[int]) -> EmbeddingRequestOutput:
            return EmbeddingRequestOutput(name, EmbeddingOutput(values.tolist()), ids)

        return self._pool("embed", "embed", prompts, pooling_params, tokenization_kwargs, use_tqdm, wrap)

    def classify(
        self,
        prompts: Prompts,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """The probability of each class for each prompt, in `outputs.probs`."""

        def wrap(name: str, values: "array[float]", _: int, ids: list[int]) -> ClassificationRequestOutput:
            return ClassificationRequestOutput(name, ClassificationOutput(values.tolist()), ids)

        return self._pool(
            "classify", "classify", prompts, pooling_params, tokenization_kwargs, use_tqdm, wrap
        )

    def _pool(
        self,
        method: str,
        task: str,
        prompts: Prompts,
        pooling_params: Any,
        tokenization_kwargs: Mapping[str, Any] | None,
        use_tqdm: UseTqdm,
        wrap: Callable[[str, "array[float]", int, list[int]], Result],
    ) -> list[Result]:
        engine, inputs = self._engine, as_list(prompts)
        self._check_task(task, method)
        params = for_each(pooling_params, len(inputs), "pooling_params", PoolingParams, PoolingParams())
        if other := next((one.task for one in params if one.task not in (None, task)), None):
            raise ValueError(f"pooling_params has the task {other!r}, but this call's is {task!r}")
        shared = tokenization_fields(tokenization_kwargs)
        ids = list(itertools.islice(self._request_ids, len(inputs)))

        def make(index: int) -> PoolingRequest[Result]:
            fields = pooling_fields(prompt_fields(inputs[index]) | shared, params[index])
            return PoolingRequest(engine, task, fields, lambda _, *pooled: wrap(str(ids[index]), *pooled))

        results = run_all(len(inputs), make, "prompts[{}]".format, engine.info.max_num_seqs, use_tqdm)
        return [result for (result,) in results]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """How well each text of `data_2` answers the query in `data_1`, or the query at the same index.

        A cross-encoder gives its own score, and an embedding model the cosine.
        """
        engine = self._engine
        self._check_task("score", "score")
        queries, documents = as_list(data_1, "data_1"), as_list(data_2, "data_2")
        if len(queries) not in (1, len(documents)):
            raise ValueError(
                f"data_1 must have 1 text or {len(documents)}, as data_2 has, but has {len(queries)}"
            )
        size = _DOCUMENTS_PER_REQUEST if len(queries) == 1 else 1
        shared = tokenization_fields(tokenization_kwargs)
        shared["use_activation"] = (pooling_params or PoolingParams()).use_activation
        ids = list(itertools.islice(self._request_ids, len(documents)))

        def make(index: int) -> PoolingRequest[ScoringRequestOutput]:
            def wrap(at: int, values: "array[float]", _: int, tokens: list[int]) -> ScoringRequestOutput:
                return ScoringRequestOutput(str(ids[index * size + at]), ScoringOutput(values[0]), tokens)

            texts = {
                "data_1": queries[index % len(queries)],
                "data_2": documents[index * size : (index + 1) * size],
            }
            return PoolingRequest(engine, "score", texts | shared, wrap)

        def place(index: int) -> str:
            return f"data_2[{index * size}:{min(len(documents), (index + 1) * size)}]"

        results = run_all(-(-len(documents) // size), make, place, engine.info.max_num_seqs, use_tqdm)
        return list(itertools.chain.from_iterable(results))

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the checkpoint's own defaults, and else vLLM's."""
        defaults = self._engine.info.sampling_defaults
        if defaults["max_tokens"] == self._engine.info.max_model_len:
            del defaults["max_tokens"]
        # They were floats of 32 bits.
        return SamplingParams.from_optional(
            **{name: float(f"{v:.7g}") if isinstance(v, float) else v for name, v in defaults.items()}
        )

    def get_metrics(self) -> list[Metric]:
        """The metrics that the server has at /metrics."""
        return read_metrics(self._engine.model.scrape_metrics())

    def reset_prefix_cache(self) -> bool:
        """Forgets every cached prefix."""
        if self._engine.model.is_loaded():
            self._engine.model.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1) -> None:
        """Aborts open requests, and frees the weights and the KV cache. Level 0 only pauses.

        After level 1, `wake_up` refuses a checkpoint whose files have changed. After level 2, it takes them.
        """
        self._engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Loads the model again. With `tags`, it waits until both "weights" and "kv_cache" are named."""
        self._engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def _check_task(self, task: str, method: str) -> None:
        self._engine.check_task(task, method)
        if self._engine.is_sleeping:  # a paused engine would keep the caller waiting for ever
            raise RuntimeError("the model is asleep: call wake_up() first")
