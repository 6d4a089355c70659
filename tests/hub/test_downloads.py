"""Downloads from a mock hub into a fresh cache."""

import fcntl
import json
import subprocess
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from support import made_tokenizers, tiny_models
from support.mock_hub import MODEL, MockHub, describe

INDEX = "model.safetensors.index.json"
SHARD = "sub folder/first.safetensors"
PROMPT = ["--prompt", "Hi", "--temperature", "0", "--max-tokens", "3", "--seed", "0", "--json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A sharded model, with one shard in a folder of its own."""
    path = tiny_models.write_model(tmp_path_factory.mktemp("hub"), "llama", max_shard_size="150KB")
    first = min(path.glob("*.safetensors"))
    (path / SHARD).parent.mkdir()
    first.rename(path / SHARD)
    (path / INDEX).write_text((path / INDEX).read_text().replace(first.name, SHARD))
    return made_tokenizers.save(path, vocab_size=259)


@pytest.fixture(scope="module")
def files(folder):
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def expected(isobatch, folder):
    return isobatch.run("generate", "--model", folder, *PROMPT).stdout


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with MockHub(files | {"README.md": b"x", "unused.safetensors": b"x"}) as server:
        server.replace_real_hub(monkeypatch, tmp_path)
        monkeypatch.setenv("HF_ENDPOINT", server.url + "/")  # as users may write it
        yield server


@pytest.fixture
def generate(isobatch, hub):
    return lambda model=MODEL, **options: isobatch.run(
        "generate", "--model", model, *PROMPT, **options
    )


@pytest.fixture
def blob(files, tmp_path):
    path = tmp_path / "hub/models--owner--model/blobs" / describe(SHARD, files[SHARD])["lfs"]["oid"]
    path.parent.mkdir(parents=True)
    return path


def test_only_needed_files_come_and_only_once(hub, generate, files, expected):
    assert generate().stdout == generate().stdout == expected
    assert sorted(hub.downloads) == [(name, 0) for name in sorted(files)]


def test_a_model_too_big_to_hold_is_refused_before_its_weights_come(isobatch, hub):
    huge = ["--config", "intermediate_size=4000000", "--config", "num_hidden_layers=4000"]
    done = isobatch.run("generate", "--model", MODEL, *huge, *PROMPT, status=1)
    assert "the weights need 9216" in done.stderr
    assert not any(name.endswith(".safetensors") for name, _ in hub.downloads)


def test_tokenize_and_random_weights_fetch_no_weights(isobatch, hub):
    isobatch.run("tokenize", "--model", MODEL, *PROMPT)
    isobatch.run("generate", "--model", MODEL, "--random-weights", *PROMPT)
    assert [name for name, _ in hub.downloads if "safetensors" in name] == []


def test_huggingface_hub_reads_our_cache(generate, files, tmp_path):
    generate()
    for name, data in files.items():
        path = hf_hub_download(MODEL, name, cache_dir=tmp_path / "hub", local_files_only=True)
        assert Path(path).read_bytes() == data
    assert scan_cache_dir(tmp_path / "hub").warnings == []


def test_we_read_huggingface_hubs_cache(hub, generate, files, tmp_path, expected):
    for name in files:
        hf_hub_download(MODEL, name, cache_dir=tmp_path / "own", endpoint=hub.url, token=False)
    hub.downloads.clear()
    assert generate(env={"HF_HUB_CACHE": str(tmp_path / "own")}).stdout == expected
    assert hub.downloads == []


def test_a_new_commit_reuses_unchanged_blobs(hub, generate, tmp_path):
    generate()
    hub.downloads.clear()
    hub.commit = "d" * 40
    hub.files["config.json"] += b"\n"
    generate(MODEL + "@refs/pr/1")
    assert hub.downloads == [("config.json", 0)]
    assert (tmp_path / "hub/models--owner--model/refs/refs/pr/1").read_text() == hub.commit


def test_a_broken_connection_resumes(hub, generate, expected):
    hub.cuts[SHARD] = 1000
    assert generate().stdout == expected
    assert [start for name, start in hub.downloads if name == SHARD] == [0, 1000]


@pytest.mark.parametrize(
    ("is_sound", "resumes", "starts"),
    [(True, True, [500]), (False, True, [500, 0]), (True, False, [0, 0])],
)
def test_what_an_earlier_run_left_is_used_if_it_can_be(
    hub, generate, files, blob, is_sound, resumes, starts
):
    blob.with_suffix(".incomplete").write_bytes(files[SHARD][:500] if is_sound else b"x" * 500)
    hub.resumes = resumes
    generate()
    assert blob.read_bytes() == files[SHARD]
    assert [start for name, start in hub.downloads if name == SHARD] == starts


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json"])
def test_a_wrong_checksum_is_refused_and_not_kept(hub, generate, files, expected, name):
    hub.damaged[name] = files[name][:-1] + b"?"
    assert f"{name}: the download's checksum" in generate(status=1).stderr
    hub.damaged.clear()
    assert generate().stdout == expected


def test_a_download_waits_for_the_lock(isobatch, hub, blob, files, tmp_path):
    lock_path = tmp_path / "hub/.locks/models--owner--model" / f"{blob.name}.lock"
    lock_path.parent.mkdir(parents=True)
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen([isobatch.path, "generate", "--model", MODEL, *PROMPT])
        while (INDEX, 0) not in hub.downloads and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.5)
        assert process.poll() is None
        blob.write_bytes(files[SHARD])
    assert process.wait(60) == 0
    assert (SHARD, 0) not in hub.downloads


def test_offline_uses_only_a_whole_cache(hub, generate, expected, blob):
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "HF_HUB_OFFLINE" in generate(env=offline, status=1).stderr
    assert hub.authorizations == []
    generate()
    hub.authorizations.clear()
    assert generate(env=offline).stdout == expected
    assert generate(f"{MODEL}@{hub.commit}", env=offline).stdout == expected
    blob.unlink()
    assert SHARD in generate(env=offline, status=1).stderr
    assert hub.authorizations == []


def test_a_download_without_weights_leaves_the_whole_one_in_use(isobatch, hub, generate, expected):
    generate()
    hub.commit = "d" * 40
    isobatch.answer("tokenize", MODEL, [{"prompt": "a"}])
    assert generate(env={"HF_HUB_OFFLINE": "1"}).stdout == expected


def test_the_cache_serves_when_the_hub_is_down(hub, generate, expected):
    generate()
    hub.status = 503
    assert generate().stdout == expected
    hub.__exit__()
    assert generate().stdout == expected


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_only_to_the_endpoint(hub, generate, files, tmp_path, source):
    (tmp_path / "token").write_text("from-file\n")
    with MockHub(files) as storage:
        hub.storage_url = storage.url
        generate(env={"HF_TOKEN": "from-variable"} if source == "variable" else {})
    assert set(hub.authorizations) == {f"Bearer from-{source}"}
    assert set(storage.authorizations) == {None}


def test_a_next_page_on_another_host_is_not_fetched(hub, generate, files):
    with MockHub(files) as other:
        hub.pages_url = other.url
        assert "another host" in generate(status=1).stderr
    assert other.authorizations == []


@pytest.mark.parametrize("lie", ["commit", "hash", "shard", "revision"])
def test_no_name_leads_outside_the_cache(hub, generate, tmp_path, lie):
    escape = "../../../../escaped"
    if lie == "commit":
        hub.commit = escape[3:]
    elif lie == "hash":
        hub.lies["config.json"] = {"oid": escape[3:]}
    elif lie == "shard":
        hub.files |= {escape: b"x", INDEX: json.dumps({"weight_map": {"w": escape}}).encode()}
    message = generate(f"{MODEL}@{escape[3:]}" if lie == "revision" else MODEL, status=1).stderr
    assert ("outside the model's folder" if lie == "shard" else lie) in message
    assert list(tmp_path.rglob("escaped*")) == []


@pytest.mark.parametrize("name", ["./model", "/no/such", "model", "a/b/c", "../x", "a b/c"])
def test_a_mistyped_path_never_asks_the_hub(hub, generate, name):
    assert f"{name}: no such folder" in generate(name, status=1).stderr
    assert hub.authorizations == []


def test_refusals_say_what_to_do(hub, generate):
    assert "no such folder, and the hub does not give it" in generate("a/b", status=1).stderr
    del hub.files[INDEX]
    assert "has no model.safetensors" in generate(status=1).stderr
    hub.status = 401
    assert "set HF_TOKEN" in generate(status=1).stderr
