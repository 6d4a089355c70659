"""A job with an input, an output and a journal, and ways to run it."""

import json
import random
import subprocess
from pathlib import Path


def preloaded(source, folder):
    """Variables that put this C code's functions in front of the libraries'."""
    include, library = Path(__file__).parents[2] / "include", folder / "preloaded.so"
    command = ["cc", "-shared", "-fPIC", "-I", include, "-o", library, "-x", "c", "-", "-ldl"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def make_lines(n_requests, n_tokens=30):
    """With several samples, and with each kind of failure."""
    chance = random.Random(0)
    requests = [
        {"prompt": f"é {i}", "max_tokens": chance.randint(1, n_tokens), "n": chance.randint(1, 3)}
        for i in range(n_requests)
    ]
    requests[1] = {"prompt_token_ids": [9999], "n": 3}
    requests[2] = {"prompt": "a", "n": 2, "logit_bias": dict.fromkeys(range(320), -1e39)}
    return [*map(json.dumps, requests[:3]), "{", *map(json.dumps, requests[3:])]


class Job:
    def __init__(self, isobatch, model, folder, lines, command="generate", flags=("--seed", 1)):
        self.isobatch = isobatch
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.journal = folder / "out.jsonl.resume"
        self.input.write_text("".join(line + "\n" for line in lines))
        self.arguments = [command, "--model", model, "--input", self.input, "--threads", 1, *flags]

    def unbroken(self, status=1):
        return self.isobatch.run(*self.arguments, status=status).stdout.encode()

    def run(self, *flags, status=1, **options):
        arguments = [*self.arguments, "--output", self.output, *flags]
        return self.isobatch.run(*arguments, status=status, **options).stderr

    def start(self, *flags, **options):
        command = [self.isobatch.path, *self.arguments, "--output", self.output, *flags]
        return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, **options)

    def size(self):
        return self.output.stat().st_size if self.output.exists() else 0

    def cut(self, n_bytes):
        self.output.write_bytes(self.output.read_bytes()[:n_bytes])

    def refusal(self, *flags, **options):
        before = self.output.read_bytes(), self.journal.read_bytes()
        message = self.run("--resume", *flags, **options)
        assert (self.output.read_bytes(), self.journal.read_bytes()) == before
        assert "Nothing was changed" in message
        return message
