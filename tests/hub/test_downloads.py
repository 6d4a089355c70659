"""Downloads from a mock hub into a fresh cache."""

import fcntl
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from huggingface_hub import (
    _CACHED_NO_EXIST,
    hf_hub_download,
    scan_cache_dir,
    snapshot_download,
    try_to_load_from_cache,
)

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


def test_a_quantised_model_is_judged_by_its_size_in_blocks(isobatch, hub):
    sizes = dict(hidden_size=64, intermediate_size=4000000, num_hidden_layers=4000)
    keys = json.dumps(sizes | dict(quantization_config=dict(quant_method="gptq", bits=4)))
    done = isobatch.run("generate", "--model", MODEL, "--hf-overrides", keys, *PROMPT, status=1)
    assert "the weights need 1728" in done.stderr  # 4.5 bits each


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


def test_the_cache_serves_when_the_hub_is_down_and_names_its_commit(hub, generate, expected):
    assert "commit" not in generate().stderr
    hub.status = 503
    broken = generate()
    hub.__exit__()
    for done in (broken, generate()):
        assert done.stdout == expected
        assert f"using commit {hub.commit} from the cache" in done.stderr


def test_one_failure_does_not_bring_an_older_commit(hub, generate, tmp_path):
    generate()
    hub.commit = "d" * 40
    hub.refusals["listing"] = [(503, {})]
    assert "using commit" not in generate().stderr
    assert (tmp_path / "hub/models--owner--model/refs/main").read_text() == hub.commit


@pytest.mark.parametrize("what", ["listing", SHARD])
def test_a_busy_hub_is_asked_five_more_times(hub, generate, expected, what):
    hub.refusals[what] = [(429, {"Retry-After": 0})] * 11
    assert "HTTP 429" in generate(status=1).stderr
    assert len(hub.refusals[what]) == 5
    assert generate().stdout == expected


@pytest.mark.parametrize("header", [{"Retry-After": 500}, {"RateLimit": '"api";r=0;t=499'}])
def test_the_wait_is_the_one_that_the_hub_asks_for(isobatch, hub, header):
    hub.refusals["listing"] = [(429, header)]
    command = [isobatch.path, "generate", "--model", MODEL, *PROMPT]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = process.stderr.readline()
        process.kill()
    assert "a wait of 500 s" in line
    assert len(hub.authorizations) == 1


def test_a_pinned_commit_that_is_all_cached_needs_no_call(hub, generate, expected):
    generate()
    hub.authorizations.clear()
    done = generate(f"{MODEL}@{hub.commit}")
    assert (done.stdout, hub.authorizations) == (expected, [])
    assert "cache" not in done.stderr


OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer_config.json", "tokenizer.json"]
)
def test_a_file_that_was_not_fetched_is_not_taken_to_be_absent(
    hub, generate, files, tmp_path, expected, name
):
    for other in files.keys() - {name}:
        hf_hub_download(MODEL, other, cache_dir=tmp_path / "hub", endpoint=hub.url, token=False)
    assert f"its {name} was not downloaded" in generate(env=OFFLINE, status=1).stderr
    assert generate(f"{MODEL}@{hub.commit}").stdout == generate(env=OFFLINE).stdout == expected


def test_absence_is_recorded_as_huggingface_hub_records_it(hub, generate, tmp_path):
    del hub.files["generation_config.json"]
    assert generate().stdout == generate(env=OFFLINE).stdout
    mark = try_to_load_from_cache(MODEL, "generation_config.json", cache_dir=tmp_path / "hub")
    assert mark is _CACHED_NO_EXIST


def test_huggingface_hubs_listing_settles_every_doubt(hub, generate, tmp_path):
    del hub.files["generation_config.json"]
    hub.files["chat_template.jinja"] = b"a"
    where = dict(cache_dir=tmp_path / "hub", endpoint=hub.url, token=False)
    snapshot_download(MODEL, ignore_patterns="*.jinja", **where)
    assert "its chat_template.jinja was not downloaded" in generate(env=OFFLINE, status=1).stderr
    snapshot_download(MODEL, **where)
    assert "cache" not in generate(env=OFFLINE).stderr


def test_a_cache_without_marks_serves_and_says_what_it_cannot_know(generate, expected, tmp_path):
    generate()
    shutil.rmtree(tmp_path / "hub/models--owner--model/.no_exist")
    done = generate(env=OFFLINE)
    assert done.stdout == expected
    assert "added_tokens.json, chat_template.jinja" in done.stderr
    generate()
    assert "cache" not in generate(env=OFFLINE).stderr


def test_the_older_variables_count(hub, generate, tmp_path):
    assert "TRANSFORMERS_OFFLINE" in generate(env={"TRANSFORMERS_OFFLINE": "1"}, status=1).stderr
    assert hub.authorizations == []
    generate(env={"HUGGINGFACE_HUB_CACHE": "${HF_HOME}/a$NO_SUCH", "HUGGING_FACE_HUB_TOKEN": "old"})
    assert (tmp_path / "a$NO_SUCH/models--owner--model/refs/main").exists()
    assert set(hub.authorizations) == {"Bearer old"}
    hub.authorizations.clear()
    generate(env={"HF_TOKEN": "secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert set(hub.authorizations) == {None}


def test_a_group_can_share_the_locks(generate, tmp_path):
    umask = os.umask(0o077)
    try:
        generate()
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("hub/.locks/*/*")} == {0o664}


def test_an_id_needs_no_owner(hub, generate, expected, tmp_path):
    hub.moved["gpt2"] = MODEL
    assert generate("gpt2").stdout == expected
    assert hf_hub_download("gpt2", INDEX, cache_dir=tmp_path / "hub", local_files_only=True)


def test_the_hubs_own_cause_is_given(hub, generate):
    generate()
    hub.revisions = []
    assert "no such revision" in generate(status=1).stderr
    hub.status = 403
    hub.refusal_headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Under review"}
    assert "is gated (HTTP 403: Under review): ask for access" in generate("a/b", status=1).stderr


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", dict(model_type="gemma", quantization_config={}), 'model_type "gemma"'),
        ("config.json", dict(quantization_config={"bits": 4}), "quantization_config is not"),
        ("tokenizer.json", dict(normalizer={"type": "NFKC"}), "normalizer NFKC"),
        ("config.json", dict(quantization_config=dict(quant_method="gptq", bits=3)), "bits 3 is"),
        ("adapter_config.json", dict(peft_type="IA3"), 'peft_type "IA3" is not supported'),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_come(
    hub, generate, name, change, words
):
    hub.files[name] = json.dumps(json.loads(hub.files.get(name, "{}")) | change).encode()
    assert words in generate(status=1).stderr
    assert [name for name, _ in hub.downloads if "safetensors" in name] == []


def test_an_unreadable_tokenizer_may_be_replaced(isobatch, hub, folder, expected):
    hub.files["tokenizer.json"] = b"{}"
    assert (
        isobatch.run("generate", "--model", MODEL, "--tokenizer", folder, *PROMPT).stdout
        == expected
    )


def test_the_weights_that_the_config_names_are_fetched(hub, generate, expected):
    config = json.loads(hub.files["config.json"]) | {"transformers_weights": f"own.{INDEX}"}
    hub.files |= {"config.json": json.dumps(config).encode(), f"own.{INDEX}": hub.files[INDEX]}
    hub.files["model.safetensors"] = b"x"
    assert json.loads(generate().stdout)["token_ids"] == json.loads(expected)["token_ids"]
    assert ("model.safetensors", 0) not in hub.downloads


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


@pytest.mark.parametrize("name", ["./model", "/no/such", "a--b", "a/b/c", "../x", "a b/c"])
def test_a_mistyped_path_never_asks_the_hub(hub, generate, name):
    assert f"{name}: no such folder" in generate(name, status=1).stderr
    assert hub.authorizations == []


def test_refusals_say_what_to_do(hub, generate):
    assert "no such folder, and the hub does not give it" in generate("a/b", status=1).stderr
    del hub.files[INDEX]
    assert "has no model.safetensors" in generate(status=1).stderr
    hub.status = 401
    assert "set HF_TOKEN" in generate(status=1).stderr
