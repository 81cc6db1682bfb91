"""Prints the table of docs/cpu-threads.md: steps of four published models, projected onto many cores.

Each model has its published widths, a few of its layers, random weights, and a vocabulary that is cut as its
layers are, so that the lm_head keeps its share of a step.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from published import FULL, LINEAR, MODELS, SLIDING, Config

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "bench" / "projection"
SHAPES = {
    "1x1@1000": "1 client at 1k",
    "16x1@1000": "16 at 1k",
    "1x1@100000": "1 at 100k",
    "16x1@100000": "16 at 100k",
    "1x512": "prefill 512",
}

QWEN_MOE = MODELS["Qwen3.5-2B"].config | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 10,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 128,
        "modules_to_not_convert": ["linear_attn", "self_attn", "shared_expert", "mlp.gate", "lm_head"],
    },
}


# The layers that are kept. Prefill runs most of the last one for a single row.
CUTS = {
    "Qwen3.5-2B": (MODELS["Qwen3.5-2B"].config, [FULL, LINEAR, LINEAR, LINEAR]),
    "Qwen3.5-35B-A3B": (QWEN_MOE, [FULL, LINEAR, LINEAR, LINEAR]),
    "gpt-oss-20b": (MODELS["gpt-oss-20b"].config, [FULL, SLIDING]),
    "Gemma-4-31B-NVFP4": (MODELS["Gemma-4-31B-NVFP4"].config, [SLIDING, FULL]),
}


def project(config: Config, layers: list[str], arguments: list[str]) -> list[dict[str, float]]:
    share = len(layers) / len(config["layer_types"])
    vocabulary = int(config["vocab_size"] * share) // 64 * 64
    cut = config | {"layer_types": layers, "num_hidden_layers": len(layers), "vocab_size": vocabulary}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(cut))
        command = [str(PROGRAM), folder, "--dummy", "--layer-share", str(share), *arguments]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return [json.loads(line) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), help="SEQUENCESxROWS[@DEPTH]")
    parser.add_argument("--cores", default="32")
    parser.add_argument("--barrier-us", default="3", help="the cost of starting and ending a job")
    parser.add_argument("--bandwidth-gb", default="300", help="of all cores together, in GB/s")
    parser.add_argument("--jobs", action="store_true", help="lists each job's time on standard error")
    given = parser.parse_args()
    flags = ["--cores", given.cores, "--barrier-us", given.barrier_us, "--bandwidth-gb", given.bandwidth_gb]

    print("| Model | Step | 2 cores, real | 2 cores, projected | Projected | Of the ideal | By job |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name in given.models:
        rows = project(*CUTS[name], [*flags, *["--jobs"] * given.jobs, *given.shapes])
        for shape, row in zip(given.shapes, rows, strict=True):
            times = [f"{row[key] * 1e3:,.2f}" for key in ("two_real", "two_projected", "projected")]
            shares = [f"{row[key] / row['projected']:.0%}" for key in ("ideal", "ideal_by_job")]
            cells = [name, SHAPES.get(shape, shape), *times, *shares]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
