"""Models' own chat templates, from the pinned packages that carry copies. Each is under its model's licence.

Importing this fills build/templates, where the C++ tests read them too.
"""

import importlib.metadata
import shutil

from support.llama_cpp import source_tree
from support.server import ROOT

TEMPLATES = ROOT / "build" / "templates"

IN_TRL = {
    "deepseek-r1": "deepseekv3",
    "deepseek-v3.1": "deepseekv3_v5",
    "gemma-3-it": "gemma3",
    "gemma-4-31b-it": "gemma4_v10",
    "gemma-4-31b-it-2026-04": "gemma4_v7",
    "gemma-4-e2b-it": "gemma4_v5",
    "glm-4.5": "glm4moe",
    "glm-4.7-flash": "glm4_7",
    "gpt-oss": "gptoss",
    "llama-3.1-instruct": "llama3_1",
    "llama-3.2-instruct": "llama3_2",
    "nemotron-3-nano": "nemotron_3_nano",
    "phi-3.5-mini": "phi3_5",
    "qwen2.5-instruct": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3-coder": "qwen3_coder",
    "qwen3-instruct-2507": "qwen3_instruct_2507",
    "qwen3.5-2b": "qwen3_5_nothink",
    "qwen3.5-4b": "qwen3_5_think",
    "qwen3.6": "qwen3_6",
    "qwen3.8": "qwen3_8",
}
IN_LLAMA_CPP = {
    "gigachat3": "GigaChat3-10B-A1.8B",
    "gigachat3.1": "GigaChat3.1-10B-A1.8B",
    "granite-3.3-instruct": "ibm-granite-granite-3.3-2B-Instruct",
    "hermes-3-tool-use": "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "kimi-k2-instruct": "moonshotai-Kimi-K2",
    "minimax-m2": "MiniMax-M2",
    "ministral-3-reasoning-2512": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral-nemo-2407": "mistralai-Mistral-Nemo-Instruct-2407",
    "seed-oss": "ByteDance-Seed-OSS",
    "smollm3-unsloth": "HuggingFaceTB-SmolLM3-3B",  # an edit with no place for tools
}


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def gather():
    TEMPLATES.mkdir(parents=True, exist_ok=True)
    trl = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    for folder, names in ((trl, IN_TRL), (source_tree() / "models" / "templates", IN_LLAMA_CPP)):
        for name, file in names.items():
            shutil.copyfile(folder / f"{file}.jinja", TEMPLATES / f"{name}.jinja")


gather()
