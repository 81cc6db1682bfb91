"""MPNet, ModernBERT and Nomic BERT, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from support.parity import edit_config
from support.server import run, serve
from support.tiny import FULL, PASSAGE, SLIDING, write_encoder

MPNET = "sentence-transformers/all-mpnet-base-v2"
# The longest goes past ModernBERT's window and the last of MPNet's buckets.
TEXTS = ["Hi", "The tide comes in twice a day.", PASSAGE[:700].replace("!", "")]
ROPE = {"rope_type": "default", "rope_theta": 300.0}
SETTINGS = {
    "mpnet": {},
    "modernbert": {"local_attention": 14, "norm_bias": True, "classifier_pooling": "mean"}
    | {"rope_parameters": {FULL: ROPE | {"rope_theta": 5e3}, SLIDING: ROPE}}
    | dict.fromkeys(["bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"], 0),
    "nomic_bert": {"rope_parameters": ROPE},
}


def published_modernbert(config):
    del config["layer_types"], config["rope_parameters"]
    config |= {"global_rope_theta": 5e3, "local_rope_theta": 300.0, "global_attn_every_n_layers": 3}


def published_nomic(config):
    renames = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
    renames |= {"intermediate_size": "n_inner", "max_position_embeddings": "max_trained_positions"}
    config |= {new: config.pop(old) for old, new in renames.items()}
    config |= {
        "rotary_emb_base": config.pop("rope_parameters")["rope_theta"],
        "activation_function": "swiglu",
    }


def reference(model, tokenizer, text):
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    # MPNet takes id 1 for padding, which has no position. Here it is the first token.
    first = 2 if model.config.model_type == "mpnet" else 0
    with torch.no_grad():
        return model(ids, position_ids=torch.arange(ids.shape[1])[None] + first)[0][0].numpy()


@pytest.mark.parametrize(
    ("kind", "publish"),
    [("mpnet", None), ("modernbert", published_modernbert), ("nomic_bert", published_nomic)],
)
def test_hidden_states(tmp_path, kind, publish):
    model, tokenizer = write_encoder(tmp_path, kind, transformers.AutoModel, **SETTINGS[kind])
    if publish:
        edit_config(tmp_path, publish)
    with serve(tmp_path) as server:
        assert "does not use" not in server.log()
        fields = {"task": "token_embed", "use_activation": False}
        together = server.post("/pooling", input=TEXTS, **fields)["data"]
        for text, item in zip(TEXTS, together, strict=True):
            np.testing.assert_allclose(item["data"], reference(model, tokenizer, text), rtol=0, atol=3e-3)
            assert server.post("/pooling", input=text, **fields)["data"][0]["data"] == item["data"]


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("per_token", [False, True])
def test_classification(tmp_path, kind, per_token):
    maker = getattr(transformers, f"AutoModelFor{'Token' if per_token else 'Sequence'}Classification")
    model, tokenizer = write_encoder(tmp_path, kind, maker, num_labels=3, **SETTINGS[kind])
    if per_token:
        model.save_pretrained(tmp_path, save_original_format=False)
    with serve(tmp_path) as server:
        (item,) = server.post("/pooling", input=TEXTS[2], use_activation=False)["data"]
    np.testing.assert_allclose(item["data"], reference(model, tokenizer, TEXTS[2]), rtol=0, atol=3e-3)


def test_an_option_of_the_publishers_own_code_is_refused_by_name(tmp_path):
    write_encoder(tmp_path, "nomic_bert", transformers.AutoModel, moe_every_n_layers=2)
    result = run("serve", tmp_path, "--port", 0)
    assert result.returncode == 1 and "moe_every_n_layers is 2" in result.stderr, result.stderr


@pytest.mark.slow
def test_real_mpnet():
    texts = [*TEXTS, "Grüße aus Köln, 東京!"]
    with serve(MPNET) as server:
        found = np.array([item["embedding"] for item in server.post("/v1/embeddings", input=texts)["data"]])
        assert "does not use" not in server.log()
    cosines = (found * SentenceTransformer(MPNET, device="cpu").encode(texts)).sum(1)
    print(f"lowest cosine {cosines.min():.7f}")
    assert cosines.min() >= 0.9999
