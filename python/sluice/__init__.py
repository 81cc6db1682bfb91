"""vLLM's Python API, on sluice's engine and in this process.

>>> from sluice import LLM, SamplingParams
>>> llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
>>> llm.generate("The capital of France is", SamplingParams(temperature=0))[0].outputs[0].text
"""

from ._core import __version__
from .async_llm import AsyncLLM
from .compatibility import install_as_vllm
from .engine_args import AsyncEngineArgs, EngineArgs
from .inputs import LoRARequest, PromptType, TextPrompt, TokensPrompt
from .llm import LLM
from .outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    FunctionCall,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    ToolCall,
)
from .sampling_params import (
    BeamSearchParams,
    PoolingParams,
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from .tokenizer import Tokenizer

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FunctionCall",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RepetitionDetectionParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
    "ToolCall",
    "__version__",
    "install_as_vllm",
]
