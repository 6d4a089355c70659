"""A power cut leaves either file short, or with zeros at its end. The job goes on all the same."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest

from support.jobs import Job, make_lines, preloaded

MODEL = Path(__file__).with_name("first_release") / "model"
FLAGS = ("--random-weights", "--device", "cpu", "--max-tokens", 2)

# Says when each file is synced, and how long it is then. A step takes a second by the clock
# that the command reads, and a sync takes SYNC_MILLISECONDS.
SLOW_DISK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <isobatch/isobatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static long milliseconds;

int clock_gettime(clockid_t clock, struct timespec *now)
{
    *now = (struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000};
    return 0;
}

isb_status isb_engine_step(isb_engine *engine, isb_error *err)
{
    __typeof__(isb_engine_step) *step = dlsym(RTLD_NEXT, "isb_engine_step");
    milliseconds += 1000;
    return step(engine, err);
}

int fsync(int descriptor)
{
    char link[64], path[4096] = "";
    struct stat status;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    readlink(link, path, sizeof path - 1);
    fstat(descriptor, &status);
    milliseconds += atol(getenv("SYNC_MILLISECONDS"));
    fprintf(stderr, "synced %ld %ld %s\\n", milliseconds, (long)status.st_size, path);
    errno = EIO;
    return getenv("SYNC_FAILS") && milliseconds > 0 ? -1 : 0;
}

int fdatasync(int descriptor)
{
    return fsync(descriptor);
}
"""


@pytest.fixture
def job(isobatch, tmp_path):
    lines = [*make_lines(4, 2), '{"id": 19.99, "messages": [{"role": "user", "content": "a"}]}']
    made = Job(isobatch, MODEL, tmp_path, lines, flags=(*FLAGS, "--seed", 1))
    made.run()
    made.whole = made.output.read_bytes(), made.journal.read_bytes()
    return made


def assert_resumes(job, *cuts):
    """Each cut is the bytes left, and the zeros after them."""
    for path, whole, (n_left, n_zeros) in zip(
        (job.output, job.journal), job.whole, cuts, strict=True
    ):
        path.write_bytes(whole[:n_left] + bytes(n_zeros))
    message = job.run("--resume")
    assert (job.output.read_bytes(), job.journal.read_bytes()) == job.whole, (cuts, message)


def random_cut(chance, whole):
    line_ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    near_an_end = chance.choice(line_ends) + chance.randrange(2)
    n_left = chance.choice([0, len(whole), near_an_end, *chance.choices(range(len(whole)), k=3)])
    n_lost = len(whole) - n_left
    return n_left, chance.choice([0, n_lost, chance.randint(0, n_lost)])


def test_cuts_of_both_files(job):
    chance = random.Random(0)
    for _ in range(80):
        assert_resumes(job, *(random_cut(chance, whole) for whole in job.whole))


@pytest.mark.slow
def test_every_cut_of_either_file(job):
    chance = random.Random(0)
    for side, whole in enumerate(job.whole):
        for n_left in range(len(whole)):
            for n_zeros in (0, len(whole) - n_left):
                other = job.whole[1 - side]
                for other_cut in ((len(other), 0), random_cut(chance, other)):
                    cuts = [other_cut]
                    cuts.insert(side, (n_left, n_zeros))
                    assert_resumes(job, *cuts)


def test_a_lost_block_before_a_later_one(job):
    lines, journal = job.whole
    job.output.write_bytes(lines[:512] + bytes(512) + lines[1024:])
    job.journal.write_bytes(journal[:300] + bytes(212) + journal[512:])
    assert "dropped the" in job.run("--resume")
    assert (job.output.read_bytes(), job.journal.read_bytes()) == job.whole


@pytest.mark.parametrize("left", [b"", bytes(700)], ids=["nothing", "zeros"])
def test_a_lost_journal_does_not_block_starting_again(job, left):
    job.journal.write_bytes(left)
    job.run("--overwrite")
    assert (job.output.read_bytes(), job.journal.read_bytes()) == job.whole


def test_fresh_seeds_and_the_date_outlast_the_journal(isobatch, tmp_path):
    lines = ['{"prompt": "a"}', *['{"messages": [{"role": "user", "content": "a"}], "n": 2}'] * 2]
    job = Job(isobatch, MODEL, tmp_path, lines, flags=FLAGS)
    job.run("--date", "2001-02-03", status=0)
    whole = job.output.read_bytes()
    dates = [json.loads(line).get("date") for line in whole.splitlines()]
    assert dates == [None, *["2001-02-03"] * 4]
    job.cut(len(whole) - 5)
    job.journal.write_bytes(b"")
    job.run("--resume", status=0)
    assert job.output.read_bytes() == whole


def test_what_the_journal_lost_is_not_taken_on_trust(job, tmp_path):
    lines, journal = job.whole
    foreign_files = [
        lines.replace(b"line 4", b"mine 4"),
        lines[:-3] + b'x"}',
        lines.replace(b"\n", b"\r\n"),
        lines.decode().encode("utf-16-le"),
        lines.decode().encode("utf-16-be"),
        lines[: lines.index(b"\n") + 1] + b"a note",
        lines + b"a note\n",
        b'{"id": 0, "mine": true}',
    ]
    for n_left in (0, journal.index(b"}\n") + 2, len(journal)):
        job.journal.write_bytes(journal[:n_left])
        for content in foreign_files:
            job.output.write_bytes(content)
            job.refusal()
    job.journal.write_bytes(b"")
    job.output.write_bytes(lines)
    assert "line 1 is missing from the journal" in job.refusal("--seed", 2)
    job.output.write_bytes(bytes(1024) + b"an image")
    job.refusal()
    job.journal.write_bytes(b"\0\0\0 ftypisom")
    assert "is in the way" in job.run("--overwrite")
    assert sorted(tmp_path.iterdir()) == [job.input, job.output, job.journal]


@pytest.fixture
def slow_job(isobatch, tmp_path):
    lines = ['{"prompt_token_ids": [5], "max_tokens": 1}'] * 500
    job = Job(isobatch, MODEL, tmp_path, lines, flags=(*FLAGS, "--max-batch", 1, "--quiet"))
    job.variables = preloaded(SLOW_DISK, tmp_path)
    return job


@pytest.mark.heavy  # nothing can be preloaded before a sanitizer
@pytest.mark.parametrize(("sync_milliseconds", "least_syncs"), [(1, 400), (200, 10)])
def test_both_files_are_synced_in_order_and_cheaply(
    slow_job, tmp_path, sync_milliseconds, least_syncs
):
    job = slow_job
    shutil.copy(job.input, job.output)
    variables = job.variables | {"SYNC_MILLISECONDS": str(sync_milliseconds)}
    message = job.run("--overwrite", env=variables, status=0)
    syncs = re.findall(r"^synced (\d+) (\d+) (.*)", message, re.M)
    paths = [Path(path) for _, _, path in syncs]
    assert paths[:3] == [job.output, job.journal, tmp_path]
    assert paths[3:] == [job.journal, job.output] * (len(paths) // 2 - 1)
    assert len(paths) > 2 * least_syncs
    sizes = [int(size) for _, size, _ in syncs]
    assert (sizes[0], *sizes[-2:]) == (0, job.journal.stat().st_size, job.size())
    assert len(syncs) * sync_milliseconds < 0.02 * int(syncs[-1][0])


@pytest.mark.heavy
def test_a_disk_that_cannot_sync_stops_the_job(slow_job):
    variables = slow_job.variables | {"SYNC_MILLISECONDS": "0", "SYNC_FAILS": "1"}
    assert "Input/output error" in slow_job.run(env=variables)
