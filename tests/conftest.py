"""Fixtures for every Python test. ISOBATCH_BUILD names the build folder (default: build/)."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Tests start their servers as the benchmarks do, with served.py.
sys.path.append(str(ROOT / "bench"))
# A sanitizer's report must not pass for the status 1 that a test expects.
for sanitizer in ("ASAN", "UBSAN"):
    os.environ.setdefault(f"{sanitizer}_OPTIONS", "exitcode=99")
# JAX would take most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# PyTorch and transformers make millions of objects, which the collector would keep visiting.
gc.set_threshold(50_000)


class Command:
    """Runs the isobatch binary."""

    def __init__(self, path):
        self.path = path

    def run(self, *arguments, stdin=b"", env=None, status=0):
        """The finished process, with its output as text. Its exit status must be `status`."""
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            env=os.environ | (env or {}),
            timeout=900,
            check=False,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
        assert done.returncode == status, done.stderr + done.stdout[-2000:]
        return done

    def answer(self, command, model, requests, *flags, **options):
        """The results of `command` for a list of request objects."""
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        done = self.run(command, "--model", model, "--input", "-", *flags, stdin=lines, **options)
        return [json.loads(line) for line in done.stdout.split("\n") if line]


@pytest.fixture(scope="session")
def build_folder():
    return (ROOT / os.environ.get("ISOBATCH_BUILD", "build")).resolve()


@pytest.fixture(scope="session")
def isobatch(build_folder):
    path = build_folder / "isobatch"
    assert path.exists(), f"{path} is missing: run make"
    return Command(path)


@pytest.fixture(scope="session")
def real_model():
    """The folder of SmolLM2-135M-Instruct, downloaded into the hub's cache on first use."""
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=patterns))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny random model with 320 embedding rows, a tokenizer of 259 ids and a chat template."""
    from support import made_tokenizers, tiny_models

    folder = tmp_path_factory.mktemp("chat_model")
    tiny_models.write_model(folder, "llama3", vocab_size=320)
    return made_tokenizers.save(folder, template=made_tokenizers.TEMPLATE, vocab_size=259)


@pytest.fixture(scope="session")
def gguf_model(tmp_path_factory):
    """A tiny chat model in Q8_0 and Q4_K: its folder, and what support.made_gguf writes it from."""
    from support import made_gguf, made_tokenizers, tiny_models

    folder = tmp_path_factory.mktemp("gguf_model")
    sizes = dict(vocab_size=320, hidden_size=256, intermediate_size=64, num_hidden_layers=1)
    tiny_models.write_model(folder, "llama3", tiny_models.ROUND, num_attention_heads=2, **sizes)
    made_tokenizers.save(folder, template=made_tokenizers.TEMPLATE, vocab_size=300)
    return folder, *made_gguf.describe_chat_model(folder, ("Q8_0", "Q4_K"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and config.option.markexpr != "slow":
            item.add_marker(pytest.mark.skip(reason="slow: ask for it with -m slow"))
        # Python cannot load a sanitized library.
        if "real_model" in item.fixturenames or item.path.parent == ROOT / "tests/python":
            item.add_marker("heavy")


def pytest_collection_finish():
    gc.freeze()
