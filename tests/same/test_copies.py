"""1,000 copies of a prompt, among other requests and under changing limits, give one completion.

ISOBATCH_TEST_MODEL names a model to run this on, in place of a small random one.
"""

import json
import os
import random

import pytest

from support.device import DEVICE
from support.tiny_models import ROUND, write_model

pytestmark = pytest.mark.heavy

ON_DEVICE = ("--device", DEVICE)
LIMITS = [
    (),
    ("--max-batch", 7, "--no-prefix-cache"),
    ("--max-batch", 33, "--max-step-tokens", 50, "--pad-to", 16),
    ("--max-step-tokens", 200, "--cache-tokens", 640, "--threads", 1),
    ("--max-batch", 100, "--max-step-tokens", 111, "--cache-tokens", 2000, "--no-prefix-cache"),
]
COMPARED = ("text", "token_ids", "logprobs", "digest")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return os.environ.get("ISOBATCH_TEST_MODEL") or write_model(
        tmp_path_factory.mktemp("model"), "qwen3", ROUND
    )


@pytest.mark.parametrize(
    "sampler", [{"temperature": 0}, {"temperature": 1, "top_p": 0.95, "seed": 7}], ids=str
)
def test_a_thousand_copies_give_one_completion(isobatch, model, sampler):
    rng = random.Random(0)
    prompt = rng.choices(range(1000), k=20)
    copy = {"id": "copy", "prompt_token_ids": prompt, "max_tokens": 16, **sampler}
    flags = (*ON_DEVICE, "--digest", "--ignore-eos")
    (alone,) = isobatch.answer("generate", model, [copy], *flags)

    completions = []
    for limits in LIMITS:
        others = [
            {
                "prompt_token_ids": rng.choices(range(1000), k=rng.choice([1, 5, 30, 130])),
                "max_tokens": rng.randint(1, 24),
            }
            for _ in range(40)
        ]
        requests = rng.sample([copy] * 200 + others, 240)
        results = isobatch.answer("generate", model, requests, *flags, *limits)
        completions += [result for result in results if result["id"] == "copy"]
        assert_scores_equal(isobatch, model, requests[:40], results[:40])

    assert len(completions) == 1000
    distinct = {json.dumps([result[key] for key in COMPARED]) for result in [alone, *completions]}
    assert len(distinct) == 1


def assert_scores_equal(isobatch, model, requests, results):
    texts = [
        {
            "prompt_token_ids": request["prompt_token_ids"],
            "completion_token_ids": result["token_ids"],
        }
        for request, result in zip(requests, results, strict=True)
    ]
    for scored, result in zip(
        isobatch.answer("score", model, texts, *ON_DEVICE), results, strict=True
    ):
        completion = scored["logprobs"][scored["prompt_tokens"] :]
        assert json.dumps(completion) == json.dumps(result["logprobs"])
