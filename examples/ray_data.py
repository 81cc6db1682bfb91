"""Answers each row of a data set, on several Ray actors that each hold the model.

    pip install 'ray[data]'
    python ray_data.py MODEL questions.jsonl answers/ --actors 4 --cpus 8

Each line of the input has a "question". With RAY_ADDRESS set, it runs on that cluster.
"""

import argparse
import os
from typing import Any

import ray

from sluice import LLM, SamplingParams


class Answerer:
    def __init__(self, model: str, cpus: int, max_tokens: int) -> None:
        # Ray neither pins an actor nor limits its memory, so each must be told its share.
        self.llm = LLM(model, threads=cpus, max_model_len=2048, kv_cache_memory_bytes="1G")
        self.params = SamplingParams(temperature=0, max_tokens=max_tokens)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        conversations = [[{"role": "user", "content": str(question)}] for question in batch["question"]]
        outputs = self.llm.chat(conversations, self.params, use_tqdm=False)
        return batch | {"answer": [output.outputs[0].content for output in outputs]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="for each actor")
    parser.add_argument("--gpus", type=int, default=0, help="for each actor")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()
    rows = ray.data.read_json(os.path.abspath(args.input)).repartition(args.actors).materialize()
    rows.map_batches(
        Answerer,
        fn_constructor_args=(args.model, args.cpus, args.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_cpus=args.cpus,
        num_gpus=args.gpus,
        batch_size=1024,
    ).materialize().write_json(os.path.abspath(args.output))


if __name__ == "__main__":
    main()
