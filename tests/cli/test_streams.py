"""Usage, files, pipes and signals."""

import json
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

LINES = ['{"prompt": "é"}', '{"prompt": "b"}']


def test_version_and_help(isobatch):
    assert re.fullmatch(
        r"isobatch \S+ \(numerics version \d+\)\n", isobatch.run("--version").stdout
    )
    assert "--max-tokens" in isobatch.run("--help").stdout
    assert "--max-tokens" not in isobatch.run("bench", "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "name a command"),
        ("talk", 'unknown command "talk"'),
        ("generate --prompt a", "--model is required"),
        ("generate --model", "--model needs a value"),
        ("generate --model m stray", "stray"),
        ("generate --model m --bogus", "unknown flag --bogus"),
        ("generate --model m --chat=no", "takes no value"),
        ("generate --model m --prompt a --input f", "not both"),
        ("generate --model m --max-batch 0", "--max-batch needs a whole number"),
        ("generate --model m --temperature hot", "--temperature"),
        ("generate --model m --temperature -1", "at least 0"),
        ("generate --model m --dtype f16", "--dtype"),
        ("generate --model m --device cuda:x", "--device"),
        ("generate --model m --date 2025-02-30", "--date"),
        ("generate --model m --config layers", "KEY=VALUE"),
        ("generate --model m --threads 2000", "--threads must be at most 1024"),
        ("generate --model m --cache-tokens 2000000000", "--cache-tokens must be at most"),
        ('generate --model m --logit-bias {"x":1}', '"x" is no token id'),
        ('generate --model m --logit-bias {"1":"a"}', "must be a number"),
        ("generate --model m --resume", "needs --output"),
        ("generate --model m --resume --output f --overwrite", "not both"),
        ("generate --model m --resume --output f --prompt a", "needs --input or --json"),
        ("tokenize --model m --resume --output f", "does not apply"),
        ("bench --model m --prompt a", "does not apply"),
    ],
)
def test_wrong_usage_exits_2(isobatch, arguments, words):
    done = isobatch.run(*arguments.split(), status=2)
    assert words in done.stderr
    assert done.stdout == ""


def test_streamed_text_equals_the_results(isobatch, chat_model):
    arguments = ["generate", "--model-name", chat_model, "--prompt", "a", "--prompt", "bcd"]
    arguments += ["--seed", 1, "--max-tokens", 60, "--n", 2, "--stop", "e"]
    lines = isobatch.run(*arguments, "--json").stdout.rstrip("\n").split("\n")
    expected = "".join(json.loads(line)["text"] + "\n" for line in lines)
    assert len(lines) == 4
    assert isobatch.run(*arguments).stdout == expected
    assert isobatch.run(*arguments, "--max-batch", 1).stdout == expected


def test_an_output_is_never_replaced_unasked(isobatch, chat_model, tmp_path):
    output = tmp_path / "results.jsonl"
    arguments = ["tokenize", "--model", chat_model, "--output", output]
    isobatch.run(*arguments, "--prompt", "first")
    assert "--overwrite" in isobatch.run(*arguments, "--prompt", "second", status=1).stderr
    assert "both" in isobatch.run(*arguments, "--input", output, "--overwrite", status=1).stderr
    assert "first" in output.read_text()
    isobatch.run(*arguments, "--prompt", "second", "--overwrite")
    assert json.loads(output.read_text())["text"].endswith("second")


@pytest.mark.parametrize("command", ["generate", "score", "tokenize"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent/out.jsonl", "No such file or directory"),
        ("absent/", "No such file or directory"),
        ("file/out.jsonl", "Not a directory"),
        (".", "Is a directory"),
    ],
)
def test_an_impossible_output_is_reported_before_the_model_is_read(
    isobatch, tmp_path, command, name, cause
):
    (tmp_path / "file").touch()
    output = f"{tmp_path}/{name}"
    done = isobatch.run(command, "--model", tmp_path, "--output", output, status=1)
    assert done.stderr == f"isobatch: {output}: {cause}\n"


def test_a_model_that_fails_to_load_leaves_no_output(isobatch, tmp_path):
    done = isobatch.run("generate", "--model", tmp_path, "--output", tmp_path / "out", status=1)
    assert "config.json" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_results_are_not_appended_to_the_input(isobatch, chat_model, tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text(LINES[0])
    command = [isobatch.path, "tokenize", "--model", chat_model, "--input", path]
    with path.open("a") as output:
        done = subprocess.run(
            command, stdout=output, stderr=subprocess.PIPE, timeout=60, check=False
        )
    assert b"standard output is both the input and the output" in done.stderr
    assert (done.returncode, path.read_text()) == (1, LINES[0])


@pytest.mark.parametrize("earlier", ["", "an earlier line\n"])
def test_dev_stdout_may_share_a_log_with_messages(isobatch, chat_model, tmp_path, earlier):
    arguments = ["tokenize", "--model", chat_model]
    requests = f"{LINES[0]}\n{{\n"
    expected = isobatch.run(*arguments, stdin=requests, status=1)
    command = [isobatch.path, *arguments, "--output", "/dev/stdout"]
    with (tmp_path / "log").open("w") as log:
        print(earlier, end="", file=log, flush=True)
        subprocess.run(command, input=requests.encode(), stdout=log, stderr=log, check=False)
    lines = (earlier + expected.stdout + expected.stderr).splitlines()
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(lines)


def test_a_full_disk_is_reported(isobatch, chat_model):
    arguments = ["generate", "--model", chat_model, "--prompt", "a", "--output", "/dev/full"]
    assert "/dev/full: No space left" in isobatch.run(*arguments, status=1).stderr


def test_more_requests_than_the_window_keep_their_order(isobatch, chat_model):
    requests = [{"prompt_token_ids": [1], "max_tokens": 1} for _ in range(9000)]
    requests[0]["max_tokens"] = 1000
    results = isobatch.answer("generate", chat_model, requests, "--temperature", 0)
    assert [result["id"] for result in results] == list(range(9000))
    assert len({result["logprobs"][0] for result in results}) == 1


def test_a_pipe_is_answered_line_by_line_until_ctrl_c(isobatch, chat_model):
    command = [isobatch.path, "generate", "--model", chat_model, "--max-tokens", "2"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        for index, line in enumerate(LINES):
            print(line, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == index
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        assert "interrupted after 2 answers" in process.stderr.read()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Is a directory"),
        (b"\x1f\x8b\x08\0", "zcat"),
        (b"", "holds no requests"),
        (b"id,prompt\n1,a\n", "line 1: not valid JSON"),
        (b'[{"prompt": "a', "not closed"),
    ],
)
def test_an_input_that_cannot_be_read_costs_no_output(
    isobatch, chat_model, tmp_path, content, words
):
    requests, output = tmp_path / "requests", tmp_path / "out"
    requests.mkdir() if content is None else requests.write_bytes(content)
    arguments = ["generate", "--model", chat_model, "--output", output, "--max-tokens", 1]
    isobatch.run(*arguments, stdin=LINES[0])
    before = {path: path.read_bytes() for path in tmp_path.glob("out*")}
    assert words in isobatch.run(*arguments, "--overwrite", "--input", requests, status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.glob("out*")} == before
    isobatch.run(*arguments, "--overwrite", stdin="{\n" + LINES[1], status=1)
    assert [json.loads(line)["id"] for line in output.read_bytes().splitlines()] == [0, 1]


def test_a_redirected_output_that_is_deleted_is_reported(isobatch, chat_model, tmp_path):
    path = tmp_path / "out"
    command = [isobatch.path, "tokenize", "--model", chat_model]
    pipes = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
    with path.open("w") as file, subprocess.Popen(command, stdout=file, **pipes) as job:
        job.stdin.write(LINES[0].encode() + b"\n")
        job.stdin.flush()
        while not path.stat().st_size and job.poll() is None:
            time.sleep(0.01)
        path.unlink()
        assert b"standard output was deleted" in job.communicate(LINES[1].encode())[1]
    assert job.returncode == 1


@pytest.mark.heavy
def test_answers_behind_a_long_one_are_bounded_in_bytes(isobatch, chat_model):
    long = {"prompt_token_ids": [1], "max_tokens": 500, "ignore_eos": True}
    wide = {"id": "x" * (1 << 20), "prompt_token_ids": [1], "max_tokens": 1, "n": 400}
    command = [isobatch.path, "generate", "--model", chat_model, "--threads=1", "--max-batch=8"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdin.write(f"{json.dumps(long)}\n{json.dumps(wide)}\n".encode())
        job.stdin.flush()
        assert len(json.loads(job.stdout.readline())["token_ids"]) == 500
        status = Path(f"/proc/{job.pid}/status").read_text()
        job.kill()
    assert 100 << 10 < int(status.split("VmHWM:")[1].split()[0]) < 300 << 10  # KiB
