import json
import re
import shutil
import subprocess

import pytest

from support import made_tokenizers, tiny_models


def test_verify_needs_only_a_config(isobatch, chat_model, tmp_path):
    shutil.copy(chat_model / "config.json", tmp_path)
    table = isobatch.run("verify", "--model", tmp_path, "--random-weights").stdout
    rows = ["late arrivals", "token by token", "preempted, pages", "groups and cache salts"]
    for row in (*rows, "right drafts", "right and wrong drafts", "instruction set: scalar"):
        assert re.search(rf"^{row}.* same$", table, re.MULTILINE)
    assert "Passed" in table


def test_verify_runs_the_users_requests_greedy_and_seeded(isobatch, chat_model):
    lines = '{"prompt": "Hi", "stop": "e"}\n{"prompt": "%s", "top_k": 5}' % ("long " * 30)
    flags = ["--model", chat_model, "--draft-model", chat_model, "--input", "-"]
    table = isobatch.run("verify", *flags, stdin=lines).stdout
    assert re.search(r"^drafts of the draft model .* same$", table, re.MULTILINE)
    assert "8 requests ran alone" in table
    done = isobatch.run("verify", "--model", chat_model, "--input", "-", stdin="\n{}", status=1)
    assert "line 2: " in done.stderr


@pytest.mark.parametrize(
    ("variant", "n_shared"), [("llama3", 32), ("mamba2", 64), ("nemotron-h", 64)]
)
def test_verify_resumes_a_preempted_sequence_from_the_prefix_cache(
    isobatch, tmp_path, variant, n_shared
):
    arguments = ["--model", tiny_models.write_model(tmp_path, variant), "--device", "cpu"]
    request = '{"prompt_token_ids": [1], "max_tokens": 1}'
    table = isobatch.run("verify", *arguments, "--input", "-", stdin=request).stdout
    # The copy also hits when it first starts, which must not count.
    row = rf"^preempted, with prefix cache .* {n_shared} tokens resumed +same$"
    assert re.search(row, table, re.MULTILINE)


@pytest.mark.parametrize("variant", ["llama3", "nemotron-h"])
def test_verify_has_sequences_attend_to_their_prompt_together(isobatch, tmp_path, variant):
    arguments = ["--model", tiny_models.write_model(tmp_path, variant), "--input", "-"]
    request = '{"prompt_token_ids": [1], "max_tokens": 1}'
    context = ["--config", "max_position_embeddings=2048"]
    table = isobatch.run("verify", *arguments, *context, stdin=request).stdout
    assert re.search(
        r"^prompts read once for all .* [1-9]\d* shared keys +same$", table, re.MULTILINE
    )


def test_verify_catches_sums_that_depend_on_the_batch(build_folder, chat_model):
    command = [build_folder / "tests/isobatch_faulty", "verify", "--model", chat_model]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "DIFFERENT" in done.stdout
    assert re.search(r"built-in prompt \(\d+ tokens, \w+\), position \d+: the logits", done.stderr)


def test_verify_fails_if_a_variation_did_not_happen(isobatch, chat_model):
    short_context = ["--config", "max_position_embeddings=16"]
    done = isobatch.run("verify", "--model", chat_model, *short_context, status=1)
    for row in ("prefix cache", "preempted, pages reused", "preempted, with prefix cache"):
        assert re.search(rf"^{row}.* NOT EXERCISED$", done.stdout, re.MULTILINE)


@pytest.mark.heavy
def test_bench_measures_the_standard_cases(isobatch, chat_model):
    report = json.loads(isobatch.run("bench", "--model", chat_model, "--json").stdout)
    assert [(row["case"], row["measure"]) for row in report["results"]] == [
        ("1x512", "prefill"),
        ("16x512", "prefill"),
        ("one sequence", "decode"),
        ("32 ragged", "decode"),
        ("32 ragged", "overall"),
    ]
    for row in report["results"]:
        assert 0 < row["slowest"] <= row["tokens_per_second"] <= row["fastest"]
    assert report["load_seconds"] > 0
    assert report["results"][2]["gb_per_second"] > 0


def test_bench_takes_a_custom_case(isobatch, chat_model):
    arguments = ["bench", "--model", chat_model, "--sequences", 2, "--prompt-tokens"]
    table = isobatch.run(*arguments, 9, "--new-tokens", 4).stdout
    assert re.findall(r"custom +(\w+)", table) == ["prefill", "decode", "overall"]
    assert "context of 1024" in isobatch.run(*arguments, 1024, status=1).stderr


@pytest.mark.parametrize("own", [[], ["--input", "-"]], ids=["built-in", "own"])
@pytest.mark.parametrize("variant", ["mamba2", "nemotron-h"])
@pytest.mark.heavy
def test_verify_exercises_recurrent_state(isobatch, tmp_path, variant, own):
    made_tokenizers.save(tiny_models.write_model(tmp_path, variant), vocab_size=259)
    table = isobatch.run("verify", "--model", tmp_path, *own, stdin='{"prompt": "Hi"}').stdout
    rows = ["prefix cache", "preempted, pages", "state slots reused", "cut inside", "cut between"]
    for row in [*rows, "decoded across"]:
        assert re.search(rf"^{row}.* same$", table, re.MULTILINE)
    assert "Passed" in table


def test_bench_counts_the_state_that_a_step_reads(isobatch, tmp_path):
    flags = ["--prompt-tokens", 2, "--new-tokens", 3, "--json"]
    folder = tiny_models.write_model(tmp_path, "nemotron-h")
    report = json.loads(isobatch.run("bench", "--model", folder, *flags).stdout)
    decode = report["results"][1]
    step_bytes = report["step_weight_bytes"] + report["state_bytes_per_sequence"]
    assert report["state_bytes_per_sequence"] > step_bytes / 100
    measured = decode["gb_per_second"] * 1e9 / decode["tokens_per_second"]
    assert measured == pytest.approx(step_bytes, rel=1e-4)
