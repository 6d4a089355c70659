"""OWNER/NAME:TYPE fetches the files of one model from a repository that holds many."""

import pytest

from support import made_gguf
from support.mock_hub import MODEL, MockHub

PROMPT = ["--prompt", "Hi", "--max-tokens", "3", "--seed", "0", "--json"]
PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
OTHERS = [
    *("README.md", "config.json", "mmproj-m-F16.gguf", "m-BF16.gguf", "m-Q4_K_M-imat.gguf"),
    *("m-Q2_K_L.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "m-IQ4_0.gguf"),
    *("m.q5_0-00001-of-00002.gguf", "m.q5_0-00002-of-00002.gguf"),
]


@pytest.fixture
def hub(gguf_model, tmp_path, monkeypatch):
    whole = made_gguf.write(tmp_path / "whole.gguf", *gguf_model[1:]).read_bytes()
    parts = made_gguf.write_parts(tmp_path / "m", *gguf_model[1:], 2)
    files = {name: f'{{"name": "{name}"}}'.encode() for name in OTHERS}
    files |= dict.fromkeys(["m-Q4_K_M.gguf", "m-F16.gguf", "m.q5_0.gguf", "m-Q4_0-x.gguf"], whole)
    files |= {name: part.read_bytes() for name, part in zip(PARTS, parts, strict=True)}
    with MockHub(files) as server:
        server.replace_real_hub(monkeypatch, tmp_path)
        yield server


@pytest.mark.parametrize(
    ("wanted", "fetched"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("f16@main", ["m-F16.gguf"]),
        ("Q5_0", ["m.q5_0.gguf"]),
        ("Q4_0", ["m-Q4_0-x.gguf"]),
        ("m-F16.gguf", ["m-F16.gguf"]),
        ("Q8_0", PARTS),
    ],
)
def test_only_that_type_is_fetched_and_then_runs_offline(isobatch, hub, tmp_path, wanted, fetched):
    expected = isobatch.run("generate", "--model", tmp_path / "whole.gguf", *PROMPT).stdout
    arguments = ["generate", "--model", f"{MODEL}:{wanted}", *PROMPT]
    assert isobatch.run(*arguments).stdout == expected
    assert [name for name, _ in hub.downloads] == fetched
    n_requests = len(hub.authorizations)
    assert isobatch.run(*arguments, env={"HF_HUB_OFFLINE": "1"}).stdout == expected
    assert len(hub.authorizations) == n_requests


def test_tokenizing_needs_only_the_first_part(isobatch, hub):
    isobatch.run("tokenize", "--model", f"{MODEL}:Q8_0", "--prompt", "Hi")
    assert hub.downloads == [(PARTS[0], 0)]
    arguments = ["generate", "--model", f"{MODEL}:Q8_0", *PROMPT]
    assert PARTS[1] in isobatch.run(*arguments, env={"HF_HUB_OFFLINE": "1"}, status=1).stderr
    isobatch.run(*arguments)
    assert [name for name, _ in hub.downloads] == PARTS


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (":Q2_K", "it has no GGUF file for Q2_K, only m-BF16.gguf, "),
        (":Q6_K", "name one after the colon: a-Q6_K.gguf, b-Q6_K.gguf"),
        ("", f"add a type, as in {MODEL}:Q4_K_M: m-BF16.gguf, "),
        (":", "not a hub id"),
    ],
)
def test_no_file_is_guessed(isobatch, hub, name, message):
    assert message in isobatch.run("generate", "--model", MODEL + name, *PROMPT, status=1).stderr
    assert not [name for name, _ in hub.downloads if name.endswith(".gguf")]
