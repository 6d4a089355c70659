"""A job that is killed or fills the disk ends with the file that an unbroken run writes."""

import json
import os
import platform
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support import made_tokenizers
from support.jobs import Job, make_lines, preloaded

# As the first release wrote it. Later ones must still read it.
VERSION_1 = (
    "isobatch resume 1\n"
    '{"command": "generate", "fingerprint": "FINGERPRINT", "date": "2001-02-03", '
    '"chat": true, "digest": false, "generation_config": "1349cde127705c16", '
    '"input": "17bf58e753573e7d", "seed": 1, "max_tokens": 2}\n'
    "b4df3dc2812fa479 2fbef8c1952e19fd a\n"
)

# From the 30th step on, the device is said to have failed.
LOST_DEVICE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <isobatch/isobatch.h>

isb_status isb_engine_step(isb_engine *engine, isb_error *err)
{
    static int n_steps;
    __typeof__(isb_engine_step) *step = dlsym(RTLD_NEXT, "isb_engine_step");
    isb_status status = step(engine, err);
    if (++n_steps < 30)
        return status;
    if (err)
        *err = (isb_error){ISB_DEVICE, "the device is gone"};
    return ISB_DEVICE;
}
"""


KILLED_AT_RENAME = """
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>

int rename(const char *from, const char *to)
{
    static int n_renames;
    if (n_renames++ == N_RENAMES)
        raise(SIGKILL);
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
"""


@pytest.fixture
def job(isobatch, chat_model, tmp_path):
    return Job(isobatch, chat_model, tmp_path, make_lines(8))


def kill_at_random(job, n_kills, status):
    expected = job.unbroken(status)
    chance = random.Random(0)
    sizes = []
    for kill in range(n_kills):
        # The input never ends, so that no run can finish before it is killed.
        flags = ["--resume"] * (kill > 0) + ["--input", "-", "--max-batch", chance.randint(1, 8)]
        with job.start(*flags, stdin=subprocess.PIPE) as process:
            process.stdin.write(job.input.read_bytes())
            process.stdin.flush()
            goal = min(job.size() + chance.randrange(len(expected) // n_kills), len(expected))
            while kill % 5 != 4 and job.size() < goal and process.poll() is None:
                time.sleep(0.001)
            time.sleep(chance.random() / 200)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        sizes.append(job.size())
        assert not sizes[-1] or expected.startswith(job.output.read_bytes())
    assert len(set(sizes)) > 2
    job.run("--resume", status=status)
    assert job.output.read_bytes() == expected


@pytest.mark.heavy
def test_twenty_kills_lose_and_repeat_nothing(isobatch, chat_model, tmp_path):
    kill_at_random(Job(isobatch, chat_model, tmp_path, make_lines(200)), 20, status=1)


@pytest.mark.skipif("ISOBATCH_SOAK" not in os.environ, reason="ISOBATCH_SOAK is not set")
def test_twenty_kills_of_the_real_model(isobatch, real_model, tmp_path):
    kill_at_random(Job(isobatch, real_model, tmp_path, make_lines(60, 6)[4:]), 20, status=0)


def test_a_disk_that_fills_again_and_again(job):
    expected = job.unbroken()
    # The first two limits stop the journal, and the others the output, inside a line.
    for room in (10, 300, *range(1500, len(expected), len(expected) // 5)):

        def limit(room=room):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        with job.start("--resume", preexec_fn=limit) as process:
            assert b"File too large" in process.stderr.read()
        assert process.returncode == 1
        assert job.output.read_bytes() == expected[: room if room > 300 else job.size()]
    assert "4 of " in job.run("--resume")
    assert job.output.read_bytes() == expected


@pytest.mark.heavy  # nothing can be preloaded before a sanitizer
def test_a_failure_of_the_device_is_not_kept_as_answers(job, tmp_path):
    expected = job.unbroken()
    message = job.run("--max-batch", 1, env=preloaded(LOST_DEVICE, tmp_path))
    assert "the device is gone. Stopped after" in message
    assert job.size() < len(expected)
    job.run("--resume")
    assert job.output.read_bytes() == expected


def test_a_job_goes_on_with_other_drafts(isobatch, chat_model, tmp_path):
    job = Job(isobatch, chat_model, tmp_path, make_lines(4))
    job.run("--speculate", "off")
    expected = job.output.read_bytes()
    job.cut(len(expected) // 2)
    assert "--draft-model: " in job.run("--resume", "--draft-model", tmp_path)
    job.run("--resume", "--draft-model", chat_model)
    assert job.output.read_bytes() == expected


@pytest.mark.parametrize("command", ["generate", "score"])
def test_a_job_goes_on_from_any_line(isobatch, chat_model, tmp_path, command):
    job = Job(isobatch, chat_model, tmp_path, make_lines(4), command)
    expected = job.unbroken()
    job.run()
    journal = job.journal.read_bytes()
    for end in (at + 1 for at, byte in enumerate(expected) if byte == ord("\n")):
        job.cut(end)
        job.run("--resume")
        assert (job.output.read_bytes(), job.journal.read_bytes()) == (expected, journal)


def test_what_was_written_is_kept_and_samples_keep_their_fresh_seed(isobatch, chat_model, tmp_path):
    lines = ['{"prompt": "a", "n": 3}'] * 2
    job = Job(isobatch, chat_model, tmp_path, lines, flags=("--max-tokens", 4))
    job.run(status=0)
    first = job.output.read_bytes().split(b"\n")
    job.cut(len(first[0]) + 20)
    job.run("--resume", status=0)
    second = job.output.read_bytes().split(b"\n")
    assert second[:3] == first[:3]
    assert second[3] != first[3]


def test_a_journal_of_version_1_is_read_with_its_date(isobatch, chat_model, tmp_path):
    model = shutil.copytree(chat_model, tmp_path / "model")
    made_tokenizers.save(model, template="{{ strftime_now('%F') }}", vocab_size=259)
    (model / "generation_config.json").write_text("{}")
    flags = ("--seed", 1, "--chat", "--max-tokens", 2)
    job = Job(isobatch, model, tmp_path, ['{"prompt": "a"}'] * 2, flags=flags)
    job.run("--date", "2001-02-03", status=0)
    first, second, _ = job.output.read_text().split("\n")
    job.journal.write_text(VERSION_1.replace("FINGERPRINT", json.loads(first)["fingerprint"]))
    job.output.write_text("kept\n")
    job.run("--resume", status=0)
    assert job.output.read_text() == f"kept\n{second}\n"


def test_a_job_with_a_rule_resumes_only_under_the_same_order_of_keys(
    isobatch, chat_model, tmp_path
):
    def flags(names):
        schema = {
            "type": "object",
            "properties": dict.fromkeys(names, True),
            "required": ["a", "b"],
        }
        return "--structured-outputs", json.dumps({"json": schema})

    lines = [json.dumps({"prompt": str(i), "max_tokens": 12, "seed": i}) for i in range(8)]
    job = Job(isobatch, chat_model, tmp_path, lines, flags=flags("ab"))
    job.run(status=0)
    job.cut(job.size() // 2)
    assert "structured_outputs was" in job.refusal(*flags("ba"))
    job.run("--resume", status=0)
    assert job.output.read_bytes() == job.unbroken(status=0)


def test_another_jobs_output_is_refused(job, chat_model, tmp_path):
    job.run()
    job.cut(job.size() - 5)
    assert "seed was 1, and is now 2" in job.refusal("--seed", 2)
    assert "top_k was not set, and is now 5" in job.refusal("--top-k", 5)
    assert "--generation-config was not set" in job.refusal("--generation-config", "none")
    assert "structured_outputs was" in job.refusal("--structured-outputs", '{"regex": "a"}')
    assert "chat was false" in job.refusal("--chat")
    assert "digest was false" in job.refusal("--digest")
    assert "date was" in job.refusal("--date", "2001-02-03")
    assert "fingerprint was" in job.refusal("--config", "rms_norm_eps=0.1")

    model = shutil.copytree(chat_model, tmp_path / "model")
    made_tokenizers.save(model, edit=lambda file: file.update(post_processor=None), vocab_size=259)
    assert "another tokenizer: line 1 differs" in job.refusal("--model", model)
    (model / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert "generation_config was" in job.refusal("--model", model)

    text = job.input.read_text()
    assert "line 6 differs" in job.refusal("--input", "-", stdin=text.replace("\\u00e9 4", "x"))
    assert "more than the" in job.refusal("--input", "-", stdin=text.split("\n")[0])
    job.input.write_text(text + '{"prompt": "more"}')
    assert "other input" in job.refusal()
    job.arguments[0] = "score"
    assert "command was" in job.refusal()


def test_a_pipe_that_broke_inside_a_request_costs_no_answer(job):
    text = job.input.read_text()
    job.run("--input", "-", stdin=text[:-10])
    *good, _ = job.output.read_bytes().splitlines(keepends=True)
    assert f"keep only its lines before line {len(good) + 1}," in job.refusal()
    job.output.write_bytes(b"".join(good))
    job.run("--resume")
    assert job.output.read_bytes() == job.unbroken()


def test_token_ids_are_not_answered_in_two_vocabularies(isobatch, chat_model, tmp_path):
    def swap_letters(file):
        ids = file["model"]["vocab"]
        ids["a"], ids["b"] = ids["b"], ids["a"]

    lines = ['{"prompt_token_ids": [5], "max_tokens": 2}'] * 2
    job = Job(isobatch, chat_model, tmp_path, lines)
    job.run(status=0)
    job.cut(job.size() - 5)
    other = shutil.copytree(chat_model, tmp_path / "other")
    made_tokenizers.save(other, edit=swap_letters, vocab_size=259)
    assert "made with another tokenizer" in job.refusal("--tokenizer", other)
    made_tokenizers.save(other, vocab_size=259)
    job.run("--resume", "--tokenizer", other, status=0)


def test_a_users_changes_are_never_lost(job):
    job.run()
    whole, journal = job.output.read_bytes(), job.journal.read_bytes()
    assert "--resume to carry on" in job.run()
    job.output.write_bytes(whole.replace(b"line 2", b"mine 2"))
    assert "is not as the job wrote it" in job.refusal()
    job.output.write_bytes(whole + b"a note")
    assert "more than the" in job.refusal()
    job.journal.write_bytes(journal.replace(b"resume 1", b"resume 2"))
    assert "newer isobatch" in job.refusal()
    job.journal.write_text("Curriculum vitae")
    assert "is in the way" in job.run("--overwrite")
    assert job.journal.read_text() == "Curriculum vitae"
    job.journal.unlink()
    assert "cannot be resumed" in job.run("--resume")
    assert job.output.read_bytes() == whole + b"a note"


def test_two_jobs_cannot_share_an_output(job):
    with job.start("--input", "-", stdin=subprocess.PIPE) as first:
        first.stdin.write(b'{"prompt": "a"}\n')
        first.stdin.flush()
        while not job.size() and first.poll() is None:
            time.sleep(0.01)
        for flag in ("--resume", "--overwrite"):
            assert "another job" in job.run(flag)
    assert first.returncode == 0
    assert json.loads(job.output.read_bytes())["id"] == 0


def test_a_job_whose_output_was_deleted_cannot_spoil_the_next(job):
    with job.start("--input", "-", stdin=subprocess.PIPE) as first:
        first.stdin.write(b'{"prompt": "a", "max_tokens": 1}\n')
        first.stdin.flush()
        while not job.size() and first.poll() is None:
            time.sleep(0.01)
        job.output.unlink()
        job.run()
        first.communicate(b'{"prompt": "b", "max_tokens": 1}\n')
    expected = job.output.read_bytes()
    job.cut(job.size() - 5)
    job.run("--resume")
    assert job.output.read_bytes() == expected


def test_a_link_has_its_journal_beside_the_file(job, tmp_path):
    job.output.symlink_to("cv")
    job.journal = tmp_path / "cv.resume"
    job.journal.write_text("Curriculum vitae")
    assert "is in the way" in job.run()
    job.journal.unlink()
    job.run()
    job.cut(job.size() - 5)
    job.run("--resume", "--output", tmp_path / "cv")
    assert job.output.read_bytes() == job.unbroken()


@pytest.mark.parametrize("command", ["generate", "score"])
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the job was made on x86-64")
def test_a_half_done_job_of_the_first_release_goes_on(isobatch, tmp_path, command):
    """isobatch 0.1.0 wrote these files. Never make them again."""
    folder = shutil.copytree(Path(__file__).with_name("first_release"), tmp_path / "job")
    output = folder / f"{command}.jsonl"
    *kept, _ = output.read_bytes().splitlines(keepends=True)
    arguments = [command, "--model", folder / "model", "--random-weights", "--device", "cpu"]
    arguments += ["--input", folder / "requests.jsonl", "--output", output, "--resume"]
    arguments += ["--seed", 1, "--max-tokens", 3, "--min-p", 0.1] * (command == "generate")
    assert "5 of " in isobatch.run(*arguments, status=1).stderr
    finished = output.read_bytes()
    lines = finished.splitlines(keepends=True)
    assert lines[: len(kept)] == kept

    expected = (folder / f"{command}-unbroken.jsonl").read_bytes().splitlines()
    assert len(lines) == len(expected) > len(kept) + 1
    for line, released in zip(lines, expected, strict=True):
        assert json.loads(line).items() >= json.loads(released).items()
    assert "5 of " in isobatch.run(*arguments, status=1).stderr
    assert output.read_bytes() == finished


def test_only_an_earlier_releases_job_goes_on_with_other_prompts(job, chat_model, tmp_path):
    job.run()
    job.cut(job.size() - 5)
    *kept, _ = job.output.read_bytes().splitlines(keepends=True)
    model = shutil.copytree(chat_model, tmp_path / "model")
    made_tokenizers.save(model, edit=lambda file: file.update(post_processor=None), vocab_size=259)
    job.refusal("--model", model)
    job.journal.write_bytes(job.journal.read_bytes().replace(b'"reading": 2, ', b""))
    job.refusal("--model", model, "--input", "-", stdin=job.input.read_text())
    assert job.run("--resume", "--model", model).count("from other prompts") == 1
    assert job.output.read_bytes().splitlines(keepends=True)[:-1] == kept


@pytest.mark.parametrize("as_first_release", [False, True])
def test_lines_that_failed_for_lack_of_memory_are_tried_again(
    isobatch, chat_model, tmp_path, as_first_release
):
    short = {"prompt_token_ids": [5], "max_tokens": 2}
    requests = [short, {"prompt_token_ids": [5] * 200, "n": 3, "max_tokens": 2}, short]
    requests += [{"prompt": 7}, short | {"max_tokens": 150, "n": 2, "ignore_eos": True}, short] * 2
    job = Job(isobatch, chat_model, tmp_path, map(json.dumps, requests))
    expected = job.unbroken()
    job.run("--cache-tokens", 64)
    cramped = job.output.read_bytes()
    assert cramped.count(b"raise cache_tokens") == 5
    job.output.chmod(0o640)
    job.run("--resume", "--cache-tokens", 64)
    assert job.output.read_bytes() == cramped

    job.output.write_bytes(cramped.replace(b"line 7", b"mine 7"))
    assert "line 8 is not as the job wrote it" in job.refusal()
    job.output.write_bytes(cramped[:-5])
    if as_first_release:
        journal = job.journal.read_text().replace('"reading": 2, ', "")
        job.journal.write_text(journal.replace(" R\n", " r\n").replace(" F\n", " f\n"))
    assert "tried again: 5" in job.run("--resume")
    assert job.output.read_bytes() == expected
    assert job.output.stat().st_mode & 0o777 == 0o640
    assert "tried again" not in job.run("--resume")
    assert sorted(tmp_path.iterdir()) == [job.input, job.output, job.journal]


@pytest.mark.heavy
@pytest.mark.parametrize("n_renames", [0, 1, 2])
def test_a_kill_while_lines_are_replaced_loses_nothing(isobatch, chat_model, tmp_path, n_renames):
    lines = ['{"prompt": "a"}', json.dumps({"prompt_token_ids": [5] * 200, "n": 2})] * 2
    job = Job(isobatch, chat_model, tmp_path, lines, flags=("--seed", 1, "--max-tokens", 2))
    job.run("--cache-tokens", 64)
    killer = preloaded(KILLED_AT_RENAME.replace("N_RENAMES", str(n_renames)), tmp_path)
    job.run("--resume", env=killer, status=-signal.SIGKILL)
    job.run("--resume", status=0)
    assert job.output.read_bytes() == job.unbroken(0)
    assert list(tmp_path.glob("out.jsonl.resume.*")) == []


def change_while_running(job, change):
    """One request at a time, so that most of the input is still unread."""
    with job.start("--max-batch", 1) as process:
        while not job.size() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        change()
        process.send_signal(signal.SIGCONT)
        message = process.stderr.read().decode()
    assert process.returncode == 1
    return message


@pytest.fixture
def long_job(isobatch, chat_model, tmp_path):
    request = json.dumps({"prompt_token_ids": [5], "max_tokens": 8}).ljust(1000)
    return Job(isobatch, chat_model, tmp_path, [request] * 1000)


def test_an_input_that_is_cut_during_the_job_is_reported(long_job):
    text = long_job.input.read_text()
    message = change_while_running(long_job, lambda: os.truncate(long_job.input, 1001 * 900))
    assert "changed from 1001000 to 900900 bytes" in message
    long_job.input.write_text(text)
    long_job.run("--resume", status=0)
    assert long_job.output.read_bytes().count(b'"token_ids"') == 1000


@pytest.mark.parametrize("how", ["replaced", "moved or deleted", "changed by another program"])
def test_an_output_that_is_lost_during_the_job_is_reported(long_job, tmp_path, how):
    output = long_job.output
    changes = {
        "replaced": lambda: shutil.copy(output, tmp_path / "copy").replace(output),
        "moved or deleted": output.unlink,
        "changed by another program": lambda: os.truncate(output, 0),
    }
    assert f"out.jsonl was {how} while" in change_while_running(long_job, changes[how])
