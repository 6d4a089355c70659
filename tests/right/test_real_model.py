"""SmolLM2-135M-Instruct, GPT-2 and Pythia against transformers."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from support import accuracy
from support.device import DEVICE

PASSAGES = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return fibonacci(n - 1) + fib",
    "Rivers carry silt from the mountains to the sea. Where they slow, the silt settles, and over "
    "centuries it builds a delta: flat, fertile and always at risk of flood. Farmers have lived on "
    "such land for 7,000 years, trading safety for harvests. Après la crue, tout recommence. " * 4,
]


@pytest.fixture(scope="module")
def texts(real_model):
    return AutoTokenizer.from_pretrained(real_model)(PASSAGES).input_ids


def test_f32_matches_transformers(isobatch, real_model, texts):
    accuracy.assert_f32_matches(isobatch, real_model, texts)


@pytest.mark.parametrize("index", [0, 1])
def test_64_greedy_tokens_are_equal(isobatch, real_model, texts, index):
    accuracy.assert_greedy_tokens_match(isobatch, real_model, texts[index])


def test_bf16_errs_no_more_than_transformers(isobatch, real_model, texts):
    accuracy.assert_bf16_no_worse_than_transformers(isobatch, real_model, texts, DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "distilbert/distilgpt2", "EleutherAI/pythia-160m"]
)
def test_another_real_model_matches_transformers(isobatch, name):
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download(name, allow_patterns=files, ignore_patterns="onnx/*"))
    texts = AutoTokenizer.from_pretrained(folder)(PASSAGES[:2]).input_ids
    accuracy.assert_f32_matches(isobatch, folder, texts)
    accuracy.assert_greedy_tokens_match(isobatch, folder, texts[1], n_tokens=16)
    accuracy.assert_bf16_no_worse_than_transformers(isobatch, folder, texts, DEVICE)
