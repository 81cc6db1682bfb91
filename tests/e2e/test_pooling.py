"""Embeddings, classification and scoring, against sentence-transformers and transformers."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.replay import replay
from support.server import run, serve
from support.tiny import (
    PASSAGE,
    PLAIN,
    make_model,
    randomize,
    write_checkpoint,
    write_encoder,
    write_tokenizer,
)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Hi", "", "Grüße aus Köln, 東京!", "The tide comes in twice a day.", PASSAGE[:700], PASSAGE[300:500]]
QUERY = "How often does the tide come in?"
TOO_LONG = PASSAGE * 3


@pytest.fixture(scope="module")
def embedder():
    with serve(MINILM) as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with serve(MARCO) as server:
        yield server


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM, device="cpu")


def embed(server, texts, **fields):
    return np.array(
        [item["embedding"] for item in server.post("/v1/embeddings", input=texts, **fields)["data"]]
    )


def scores(server, **fields):
    return np.array([item["score"] for item in server.post("/score", **fields)["data"]])


def pooled(server, texts, **fields):
    return [np.array(item["data"]) for item in server.post("/pooling", input=texts, **fields)["data"]]


def assert_near(found, expected, bound=2e-3):
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound)


def test_embeddings_match_sentence_transformers(embedder, minilm):
    found = embed(embedder, TEXTS)
    cosines = (found * minilm.encode(TEXTS)).sum(1)
    print(f"lowest cosine {cosines.min():.7f}")
    assert cosines.min() >= 0.9999
    assert_near(np.linalg.norm(found, axis=1), 1, 1e-6)


def test_the_openai_client_reads_base64(embedder, minilm):
    reply = embedder.openai.embeddings.create(model=MINILM, input=TEXTS)
    assert np.array_equal(
        np.float32([item.embedding for item in reply.data]), np.float32(embed(embedder, TEXTS))
    )
    assert reply.usage.prompt_tokens == sum(map(len, minilm.tokenizer(TEXTS)["input_ids"]))
    swapped = embed(embedder, "Hi", encoding_format="base64", endianness="big")[0]
    assert np.array_equal(
        np.frombuffer(base64.b64decode(swapped), ">f4"), np.float32(reply.data[0].embedding)
    )


def test_embeddings_are_batch_invariant(embedder):
    texts = [PASSAGE[start : start + start % 400] for start in range(0, 1500, 37)]
    before = embedder.metric("vllm:request_success_total")
    with ThreadPoolExecutor(8) as pool:
        alone = np.concatenate(list(pool.map(lambda text: embed(embedder, text), texts)))
    assert np.array_equal(alone, embed(embedder, texts))
    assert embedder.metric("vllm:request_success_total") - before == 2 * len(texts)


def test_dimensions_truncation_and_token_ids(embedder, minilm):
    assert_near(
        embed(embedder, TEXTS, dimensions=50),
        minilm.encode(TEXTS, truncate_dim=50, normalize_embeddings=True),
    )
    assert_near(embed(embedder, TOO_LONG, truncate_prompt_tokens=-1)[0], minilm.encode(TOO_LONG))
    assert np.array_equal(
        embed(embedder, TOO_LONG * 200, truncate_prompt_tokens=256),
        embed(embedder, TOO_LONG, truncate_prompt_tokens=-1),
    )
    ids = minilm.tokenizer(PASSAGE[:400])["input_ids"]
    for side, kept in [("right", ids[:9] + ids[-1:]), ("left", ids[:1] + ids[-9:])]:
        cut = embed(embedder, PASSAGE[:400], truncate_prompt_tokens=10, truncation_side=side)
        assert np.array_equal(cut, embed(embedder, kept))


def test_an_embedder_scores_by_cosine_and_gives_each_tokens_state(embedder, minilm):
    assert_near(scores(embedder, text_1=QUERY, text_2=TEXTS), minilm.encode(TEXTS) @ minilm.encode(QUERY))
    (states,) = pooled(embedder, QUERY, task="token_embed", use_activation=False)
    assert_near(states, minilm.encode(QUERY, output_value="token_embeddings"), 0.01)


def test_scores_match_the_cross_encoder(reranker):
    reference = CrossEncoder(MARCO, device="cpu")
    expected = reference.predict([(QUERY, text) for text in TEXTS])
    found = scores(reranker, text_1=QUERY, text_2=TEXTS)
    print(f"worst score is off by {abs(found - expected).max():.5f}")
    assert_near(found, expected, 0.01)
    pairs = [(QUERY, TOO_LONG), (TOO_LONG, QUERY), (TOO_LONG, TOO_LONG[50:])]
    queries, documents = zip(*pairs, strict=True)
    assert_near(
        scores(reranker, queries=queries, documents=documents, truncate_prompt_tokens=-1),
        reference.predict(pairs),
        0.01,
    )
    short = scores(reranker, text_1=QUERY, text_2="the tide comes in twice a day", max_tokens_per_doc=4)
    assert short == scores(reranker, text_1=QUERY, text_2="the tide comes in")


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_first(reranker, route):
    every = [item["score"] for item in reranker.post("/v1/score", queries=QUERY, items=TEXTS)["data"]]
    results = reranker.post(route, query=QUERY, documents=TEXTS, top_n=2)["results"]
    best = np.argsort(every)[::-1][:2]
    assert results == [
        {"index": i, "document": {"text": TEXTS[i]}, "relevance_score": every[i]} for i in best
    ]
    assert best[0] == 3


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/embeddings", {}, "input is required"),
        ("/v1/embeddings", {"input": []}, "at least one item"),
        (
            "/v1/embeddings",
            {"input": ["a", 5]},
            "input[1] must be a string or an array of token ids, but is 5",
        ),
        ("/v1/embeddings", {"input": [[]]}, "input[0] is empty"),
        ("/v1/embeddings", {"input": [40000]}, "input holds the token id 40000"),
        ("/v1/embeddings", {"input": ["a", TOO_LONG]}, "input[1] is too long"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most 384, but is 385"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "from 3 to 256, but is 257"),
        (
            "/v1/embeddings",
            {"input": "a", "encoding_format": "hex"},
            'float, base64, bytes, bytes_only, but is "hex"',
        ),
        ("/pooling", {"input": "a", "task": "classify"}, "one of embed, token_embed"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "as many as text_2"),
        ("/rerank", {"query": "a"}, "documents is required"),
    ],
)
def test_bad_input_is_named(embedder, route, body, words):
    reply = embedder.http.post(route, json=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text


def test_a_route_that_the_model_cannot_serve_names_those_it_can(embedder, reranker):
    with replay(["Hi"]) as writer:
        for server, route, served in [
            (embedder, "/v1/chat/completions", "/v1/embeddings"),
            (embedder, "/classify", "/rerank"),
            (reranker, "/v1/embeddings", "/classify"),
            (writer, "/v1/embeddings", "/v1/messages"),
        ]:
            reply = server.http.post(route, json={"input": "a"})
            refused, named = reply.json()["error"]["message"].split(". It serves ")
            assert reply.status_code == 404 and refused.endswith(route)
            assert served in named.split(", ") and route not in named.split(", ")
            assert route not in server.http.get("/openapi.json").json()["paths"]


def logits_of(model, tokenizer, *texts):
    with torch.no_grad():
        return model(tokenizer(*texts, return_tensors="pt")["input_ids"]).logits[0]


def test_xlm_roberta_scores_pairs(tmp_path):
    maker = transformers.AutoModelForSequenceClassification
    model, tokenizer = write_encoder(tmp_path, "xlm-roberta", maker, num_labels=1, type_vocab_size=1)
    with serve(tmp_path) as server:
        expected = [logits_of(model, tokenizer, QUERY, text).sigmoid().item() for text in TEXTS[3:]]
        assert_near(scores(server, text_1=QUERY, text_2=TEXTS[3:]), expected, 2e-4)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_sequence_classification(tmp_path, kind):
    labels = dict(enumerate(["Sea", 'S"ky', "Land"]))
    model, tokenizer = write_encoder(
        tmp_path, kind, transformers.AutoModelForSequenceClassification, id2label=labels
    )
    with serve(tmp_path) as server:
        for text, item in zip(TEXTS[3:], server.post("/classify", input=TEXTS[3:])["data"], strict=True):
            expected = logits_of(model, tokenizer, text).softmax(-1)
            assert_near(item["probs"], expected, 2e-4)
            assert (item["label"], item["num_classes"]) == (labels[expected.argmax().item()], 3)
    with serve(
        tmp_path,
        "--convert",
        "embed",
        "--pooler-config",
        '{"pooling_type": "MEAN", "use_activation": false, "dimensions": 9}',
    ) as server:
        states = model.base_model(tokenizer(QUERY, return_tensors="pt")["input_ids"]).last_hidden_state
        assert_near(embed(server, QUERY), states.mean(1)[:, :9].detach())


def test_token_classification(tmp_path):
    model, tokenizer = write_encoder(
        tmp_path, "bert", transformers.AutoModelForTokenClassification, num_labels=5
    )
    with serve(tmp_path) as server:
        assert_near(pooled(server, QUERY)[0], logits_of(model, tokenizer, QUERY).softmax(-1))


def test_every_pooling_mode_and_a_dense_module(tmp_path):
    write_encoder(tmp_path / "base", "roberta", transformers.AutoModel)
    modes = modules.Pooling.POOLING_MODES
    parts = [modules.Transformer(str(tmp_path / "base"), max_seq_length=300), modules.Pooling(48, modes)]
    reference = SentenceTransformer(modules=[*parts, modules.Dense(48 * len(modes), 20)], device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    texts = [*TEXTS[3:], TOO_LONG.replace("!", "")]
    with serve(tmp_path / "saved") as server:
        assert_near(embed(server, texts, truncate_prompt_tokens=-1), reference.encode(texts))


def test_do_lower_case(tmp_path):
    write_encoder(tmp_path, "bert", transformers.AutoModel)
    (tmp_path / "sentence_bert_config.json").write_text('\ufeff{"do_lower_case": true}\r\n')
    with serve(tmp_path) as server:
        upper, lower, other = embed(server, ["ÄΩ Sea", "äω sea", "aw sea"])
    assert np.array_equal(upper, lower) and not np.array_equal(lower, other)


@pytest.mark.parametrize(("variant", "pooling"), [("qwen3", "LAST"), ("qwen3.5", "MEAN")])
def test_a_decoder_embeds(tmp_path, variant, pooling):
    model = write_checkpoint(tmp_path, variant)
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)(PASSAGE[:400], return_tensors="pt")[
        "input_ids"
    ]
    states = model.model(ids, use_cache=False).last_hidden_state[0].detach()
    expected = torch.nn.functional.normalize(states[-1] if pooling == "LAST" else states.mean(0), dim=0)
    flags = ["--runner", "pooling", "--dtype", "float32", "--max-num-batched-tokens", 44]
    with serve(tmp_path, *flags, "--pooler-config", json.dumps({"pooling_type": pooling})) as server:
        found = embed(server, PASSAGE[:400])
        assert_near(found[0], expected, 5e-4)
        assert np.array_equal(embed(server, PASSAGE[:400]), found)


def test_a_decoder_classifies(tmp_path):
    config = make_model("qwen3", num_labels=3).config
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    randomize(model)
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path, PLAIN)
    expected = logits_of(model, transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path), QUERY)
    with serve(tmp_path) as server:
        assert_near(server.post("/classify", input=QUERY, use_activation=False)["data"][0]["probs"], expected)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-model-len", 513], "made for 512"),
        (["--convert", "classify"], "has no classifier"),
        (["--pooler-config", '{"pooling_type": "STEP"}'], 'CLS, LAST or MEAN, but is "STEP"'),
        (["--pooler-config", '{"logit_mean": 2}'], "logit_mean must be left out"),
    ],
)
def test_flags_that_cannot_be_met_stop_the_start(flags, words):
    result = run("serve", MINILM, "--port", 0, *flags)
    assert result.returncode != 0 and words in result.stderr, result.stderr


def test_a_batch_file_may_ask_for_embeddings(embedder, tmp_path):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": QUERY}}
    (tmp_path / "in").write_text(json.dumps(line))
    assert run("run-batch", MINILM, "-i", tmp_path / "in", "-o", tmp_path / "out").returncode == 0
    reply = json.loads((tmp_path / "out").read_text())["response"]["body"]
    assert np.array_equal(np.float32(reply["data"][0]["embedding"]), np.float32(embed(embedder, QUERY)[0]))


@pytest.mark.parametrize("endianness", ["little", "big"])
def test_each_embed_dtype_rounds_as_torch_does(embedder, endianness):
    exact = torch.tensor(embed(embedder, TEXTS[:3]), dtype=torch.float32)
    names = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
    for name in ("float32", "float16", "bfloat16", *names):
        narrow = exact.to(getattr(torch, names.get(name, name)))
        codes = narrow.view(torch.uint8).reshape(3, -1, narrow.element_size())
        rows = [bytes((row.flip(1) if endianness == "big" else row).flatten().tolist()) for row in codes]
        body = {"input": TEXTS[:3], "embed_dtype": name, "endianness": endianness}
        items = embedder.post("/v1/embeddings", **body, encoding_format="base64")["data"]
        assert [base64.b64decode(item["embedding"]) for item in items] == rows
        reply = embedder.http.post("/v1/embeddings", json=body | {"encoding_format": "bytes"})
        places = json.loads(reply.headers["metadata"])["data"]
        assert [reply.content[place["start"] : place["end"]] for place in places] == rows
        assert places[0]["shape"] == [384] and reply.headers["content-type"] == "application/octet-stream"


def test_coheres_embed_route(embedder):
    exact = embed(embedder, TEXTS[2:4])
    body = {
        "texts": TEXTS[2:4],
        "input_type": "search_query",
        "embedding_types": ["float", "binary", "ubinary"],
    }
    found = embedder.post("/v2/embed", **body)["embeddings"]
    bits = np.packbits(exact >= 0, axis=1).astype(int)
    assert found == {"float": exact.tolist(), "ubinary": bits.tolist(), "binary": (bits - 128).tolist()}
    assert (
        embedder.post("/v2/embed", texts=[TOO_LONG], max_tokens=9)["meta"]["billed_units"]["input_tokens"]
        == 9
    )
    assert (
        embedder.http.post("/v2/embed", json=body | {"max_tokens": 3, "truncate": "NONE"}).status_code == 400
    )


def test_invocations_is_the_route_that_its_fields_belong_to(embedder, reranker):
    assert (
        embedder.post("/invocations", input="Hi")["data"]
        == embedder.post("/v1/embeddings", input="Hi")["data"]
    )
    pairs = {"query": QUERY, "documents": TEXTS[2:4], "instruction": "Find the cause"}
    results = reranker.post("/invocations", **pairs)["results"]
    assert results == reranker.post("/v1/rerank", **pairs)["results"] and results[0]["index"] == 1
    assert '/v1/rerank ignores the field "instruction"' in reranker.log()


def test_a_rerankers_template_gets_the_pair_and_the_instruction(reranker):
    template = (
        "[CLS] {{ instruction }} : {% for role in ['query', 'document'] %}"
        "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }} ? "
        "{% endfor %}[SEP]"
    )
    with serve(MARCO, "--chat-template", template) as server:
        pair = {"text_1": QUERY, "text_2": TEXTS[3], "instruction": "Find the cause"}
        (found,) = scores(server, **pair)
        (cut,) = scores(server, **pair | {"text_2": TEXTS[3] + " More words here"}, truncate_prompt_tokens=24)
    (expected,) = reranker.post("/classify", input=f"Find the cause : {QUERY} ? {TEXTS[3]} ?")["data"][0][
        "probs"
    ]
    assert found == cut == expected


def test_a_long_text_is_embedded_in_chunks(embedder):
    config = {"enable_chunked_processing": True, "max_embed_len": 100}
    text = PASSAGE[:300]
    tokens = embedder.post("/tokenize", prompt=text)["tokens"]
    chunks = [tokens[start : start + 32] for start in range(0, len(tokens), 32)]
    mean = np.average(embed(embedder, chunks), axis=0, weights=[len(chunk) for chunk in chunks])
    with serve(MINILM, "--max-model-len", 32, "--pooler-config", json.dumps(config)) as server:
        short, long, again = embed(server, ["Hi", text, "Hi"])
        assert len(chunks) > 1 and long == pytest.approx(mean / np.linalg.norm(mean), abs=1e-6)
        assert short.tolist() == again.tolist() == embed(embedder, "Hi")[0].tolist()
        assert "max_embed_len" in server.http.post("/v1/embeddings", json={"input": text * 2}).text
        cut = embed(server, text, truncate_prompt_tokens=40)
        assert cut.tolist() == embed(server, tokens[:39] + tokens[-1:]).tolist()
        assert (
            server.post("/v1/embeddings", input=text * 2, truncate_prompt_tokens=-1)["usage"]["total_tokens"]
            == 100
        )


@pytest.mark.parametrize("size", [1, 3, 2**63 - 1])
def test_late_chunking_averages_the_tokens_of_the_whole_text(embedder, minilm, size):
    texts = TEXTS[2:4]
    reply = embedder.post("/v1/embeddings", input=texts, late_chunking_params={"chunk_size": size})
    rows = pooled(embedder, texts, task="token_embed", use_activation=False)
    for text, tokens, item in zip(texts, rows, reply["data"], strict=True):
        offsets = minilm.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
        ranges = [[start, min(start + size, len(tokens))] for start in range(0, len(tokens), size)]
        means = np.array([tokens[start:end].mean(0) for start, end in ranges])
        assert_near(item["embedding"], means / np.linalg.norm(means, axis=1, keepdims=True), 1e-5)
        words = [[pair for pair in offsets[start:end] if pair[0] < pair[1]] for start, end in ranges]
        assert item["late_chunking"]["chunks"] == [
            {"token_range": ends, "char_range": [pairs[0][0], pairs[-1][1]] if pairs else None}
            for ends, pairs in zip(ranges, words, strict=True)
        ]


def test_late_chunking_refuses_what_would_move_its_ranges(embedder):
    for name, value in [
        ("input", [5]),
        ("input", ""),
        ("truncate_prompt_tokens", 4),
        ("padding", "max_length"),
    ]:
        body = {"input": "Hi", "late_chunking_params": {"chunk_size": 2}, name: value}
        assert embedder.http.post("/v1/embeddings", json=body).json()["error"]["param"] == name


def test_padding_and_a_clients_request_id(embedder, minilm):
    tokens = minilm.tokenizer("Hi", padding="max_length", max_length=9)["input_ids"]
    padded = embed(embedder, "Hi", padding="max_length", truncate_prompt_tokens=9)
    assert padded.tolist() == embed(embedder, tokens).tolist()
    reply = embedder.post("/v1/embeddings", input="Hi", padding="max_length", request_id="mine")
    assert (reply["usage"]["prompt_tokens"], reply["id"]) == (minilm.max_seq_length, "embd-mine")


def test_the_pooler_config_sets_the_default_task():
    with serve(MINILM, "--pooler-config.task", "token_embed") as server:
        assert embed(server, "Hi")[0].tolist() == pooled(server, "Hi")[0].tolist()
        assert [pooled(server, "Hi", **task)[0].ndim for task in ({}, {"task": "embed"})] == [2, 1]
    assert "such as embed" in run("check", MINILM, "--pooler-config.task", "classify").stderr
