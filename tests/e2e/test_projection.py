"""bench/projection replays the real schedule. Only bounds that hold at any speed are checked."""

import json
import subprocess

from support.server import ROOT


def test_a_projection_is_never_better_than_its_ideal(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 512}
    config = {"model_type": "llama", "num_hidden_layers": 2, "max_position_embeddings": 2048, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    machine = ["--cores", "32", "--barrier-us", "1000000", "--bandwidth-gb", "1"]
    command = [ROOT / "build/bench/projection", tmp_path, "--dummy", *machine, "1x1@1000"]
    row = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    weights_and_cache = 2 * (2 * (4 * 256 * 256 + 3 * 256 * 512) + 512 * 256) + 2 * 1000 * 2 * 256 * 2
    assert weights_and_cache / 1e9 <= row["ideal"] <= row["ideal_by_job"] * 1.001
    assert row["jobs"] >= 2 * 5 and row["projected"] >= row["jobs"] + weights_and_cache / 1e9
