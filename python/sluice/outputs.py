"""The results of requests. The names are vLLM's."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from .inputs import LoRARequest

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass(slots=True)
class FunctionCall:
    name: str
    arguments: str  # a JSON object


@dataclass(slots=True)
class ToolCall:
    """As in OpenAI's API, so it can go back into the `tool_calls` of an assistant's message."""

    id: str
    function: FunctionCall
    type: str = "function"


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` outputs.

    `text` is all that the model wrote, as in vLLM. After `chat`, `reasoning`, `content` and `tool_calls` are
    its parsed parts, as the server gives them. Each of `logprobs` has the sampled token first.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """The result of one prompt. Nothing predicts a prompt's first token, so `prompt_logprobs[0]` is None."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: None = None
    lora_request: LoRARequest | None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None
    num_cached_tokens: int | None = None
    num_cache_creation_tokens: int | None = None


@dataclass(slots=True)
class BeamSearchSequence:
    """`tokens` and `text` begin with the prompt's."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first


@dataclass(slots=True, eq=False)
class PoolingOutput:
    data: "NDArray[np.float32]"  # a task on tokens has a row for each


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class ScoringOutput:
    score: float


Output = TypeVar("Output")


@dataclass
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass
