"""What training loops ask of logprobs: --logprobs-mode, sampling masks and scores for given prompt tokens."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from support.apis import stream
from support.parity import random_tokens
from support.server import serve
from support.tiny import write_checkpoint

GENERATE = "/inference/v1/generate"
PROMPT = random_tokens()[:40]
SAMPLING = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "repetition_penalty": 1.3, "seed": 1}
SAMPLING |= {"max_tokens": 5, "ignore_eos": True, "logprobs": 20}
BOUND = 0.01  # the cache is f16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, write_checkpoint(folder, "llama")


@pytest.fixture(scope="module")
def server(model):
    flags = ["--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
    with serve(model[0], "--dtype", "float32", *flags) as running:
        yield running


def raw_logits(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor([tokens])).logits[0].float()


def processed_logits(reference, tokens):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(12),
            transformers.TopPLogitsWarper(0.8),
        ]
    )
    return processors(torch.tensor([tokens]), raw_logits(reference, tokens)[-1:])[0]


def assert_listed(entry, expected):
    for token in [entry, *entry["top_logprobs"]]:
        assert token["logprob"] == pytest.approx(expected[token["token_id"]].item(), abs=BOUND)


def test_processed_logprobs_and_masks_are_those_of_transformers(model, server):
    (choice,) = server.post(GENERATE, token_ids=PROMPT, sampling_params=SAMPLING)["choices"]
    assert len(choice["sampling_mask"]) == 5
    for index, (mask, entry) in enumerate(
        zip(choice["sampling_mask"], choice["logprobs"]["content"], strict=True)
    ):
        expected = processed_logits(model[1], PROMPT + choice["token_ids"][:index]).log_softmax(-1)
        assert mask == expected.isfinite().nonzero().flatten().tolist()
        assert sorted(token["token_id"] for token in entry["top_logprobs"]) == mask
        assert_listed(entry, expected)

    chunks = stream(server, GENERATE, token_ids=PROMPT, sampling_params=SAMPLING | {"logprobs": None})[:-1]
    assert [mask for chunk in chunks for mask in chunk["choices"][0]["sampling_mask"]] == choice[
        "sampling_mask"
    ]


def test_a_mask_is_never_the_whole_vocabulary(server):
    refused = server.http.post(
        GENERATE, json={"token_ids": PROMPT, "sampling_params": SAMPLING | {"top_k": 0}}
    )
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "top_k")
    (greedy,) = server.post(GENERATE, token_ids=PROMPT, sampling_params={"temperature": 0, "max_tokens": 2})[
        "choices"
    ]
    assert greedy["sampling_mask"] == [[token] for token in greedy["token_ids"]]


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_logits_in_place_of_logprobs_change_no_token(model, server, mode):
    with serve(model[0], "--dtype", "float32", "--logprobs-mode", mode) as other:
        (choice,) = other.post(GENERATE, token_ids=PROMPT, sampling_params=SAMPLING)["choices"]
    expected = (
        raw_logits(model[1], PROMPT)[-1] if mode == "raw_logits" else processed_logits(model[1], PROMPT)
    )
    assert_listed(choice["logprobs"]["content"][0], expected)
    (usual,) = server.post(GENERATE, token_ids=PROMPT, sampling_params=SAMPLING)["choices"]
    assert choice["token_ids"] == usual["token_ids"]


def test_given_tokens_are_scored_from_a_position_on_with_the_same_bits_from_the_cache(model, server):
    rows = [[PROMPT[37], 5, 9], [-1, 7], [11]]
    parameters = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 0, "prompt_logprob_start": 36}
    body = {"token_ids": PROMPT, "sampling_params": parameters | {"prompt_logprob_token_ids": rows}}
    cold, warm = (server.post(GENERATE, **body, cache_salt="scores") for _ in range(2))
    scores = np.load(io.BytesIO(base64.b64decode(cold["prompt_token_id_logprobs"])))
    logprobs = raw_logits(model[1], PROMPT)[36:39].log_softmax(-1)
    expected = np.full((3, 3), -np.inf)
    for row, column in [(0, 0), (0, 1), (0, 2), (1, 1), (2, 0)]:
        expected[row, column] = logprobs[row, rows[row][column]]
    np.testing.assert_allclose(scores, expected, atol=BOUND)
    assert cold["prompt_logprobs"][:37] == [None] * 37
    assert np.float32(cold["prompt_logprobs"][37][str(PROMPT[37])]["logprob"]) == scores[0, 0]
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 36
    assert warm["prompt_token_id_logprobs"] == cold["prompt_token_id_logprobs"]
