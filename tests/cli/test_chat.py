"""The chat command, in a terminal and from a pipe; and the flags that shape a chat."""

import json
import os
import pty
import select
import signal
import termios
import time
from pathlib import Path

import pytest

MODEL = Path(__file__).with_name("first_release") / "model"
LETTERS = ",".join(map(str, range(67, 93)))
FLAGS = ("--random-weights", "--device", "cpu", "--seed", 1, "--allowed-token-ids", LETTERS)


def answers(isobatch, turns, *flags):
    """What generate says to each turn, given the earlier ones."""
    messages = []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        (result,) = isobatch.answer("generate", MODEL, [{"messages": messages}], *FLAGS, *flags)
        messages.append({"role": "assistant", "content": result["text"]})
    return [message["content"] for message in messages[1::2]]


def test_each_answer_follows_the_earlier_turns_until_clear(isobatch):
    flags = ["--max-tokens", 6, "--system", "Be brief."]
    done = isobatch.run("chat", MODEL, *FLAGS, *flags, stdin="é\n\na\\\nb\n/clear\nc\n/exit\nd\n")
    expected = [*answers(isobatch, ["é", "a\nb"], *flags), *answers(isobatch, ["c"], *flags)]
    assert done.stdout.split() == expected
    assert done.stderr.count("cut, at --max-tokens") == 3


def test_a_turn_that_is_too_long_is_taken_back(isobatch):
    flags = ["--max-tokens", 2, "--max-model-len", 60]
    done = isobatch.run("chat", "-m", MODEL, *FLAGS, *flags, stdin="a" * 99 + "\nb\n", status=1)
    assert done.stdout.split() == answers(isobatch, ["b"], *flags)
    assert "context is 60" in done.stderr


def test_a_pipe_loses_no_byte_of_a_turn(isobatch):
    flags = [*FLAGS, "--max-tokens", 6]
    expected = answers(isobatch, ["a\0b\rc", "é"], "--max-tokens", 6)
    done = isobatch.run("chat", MODEL, *flags, stdin=b"caf\xe9\na\0b\rc\r\n\xc3\xa9", status=1)
    assert (done.stdout.split(), done.stderr.count("not valid UTF-8")) == (expected, 1)
    saved = "a\0b\rc\r\né\r\n".encode("utf-16")
    assert isobatch.run("chat", MODEL, *flags, stdin=saved).stdout.split() == expected


class Terminal:
    def __init__(self, isobatch, *flags):
        self.process, self.descriptor = pty.fork()
        if self.process == 0:
            arguments = map(str, [isobatch.path, "chat", MODEL, *flags])
            os.execve(isobatch.path, list(arguments), os.environ | {"TERM": "vt100"})
        self.unread = b""

    def __enter__(self):
        self.wait_for("> ")
        return self

    def __exit__(self, *exception):
        if self.process:
            os.kill(self.process, signal.SIGKILL)
            os.waitpid(self.process, 0)
        os.close(self.descriptor)

    def wait_for(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread
            self.unread += os.read(self.descriptor, 4096)
        before, self.unread = self.unread.split(text.encode(), 1)
        return before.decode()

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def state(self):
        return Path(f"/proc/{self.process}/stat").read_text().rpartition(")")[2].split()[0]

    def is_editing(self):
        return not termios.tcgetattr(self.descriptor)[3] & termios.ICANON and self.state() == "S"

    def type(self, keys):
        """libedit shows its prompt, or an echo, a moment before it takes Ctrl-C and Ctrl-D."""
        self.wait_until(self.is_editing)
        os.write(self.descriptor, keys.encode())

    def end(self):
        self.type("\x04")
        self.wait_until(lambda: self.state() == "Z")
        process, self.process = self.process, None
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


# Python warns of fork in a process with threads; the child only calls exec.
in_a_terminal = pytest.mark.filterwarnings("ignore:.*fork")


@in_a_terminal
def test_lines_are_edited_and_recalled(isobatch):
    first, second = answers(isobatch, ["héllo", "héllo!"], "--max-tokens", 8)
    with Terminal(isobatch, *FLAGS, "--max-tokens", 8) as terminal:
        terminal.type("dropped")
        terminal.wait_for("dropped")
        terminal.type("\x03")
        terminal.wait_for("> ")
        terminal.type("éllo\x01h\n")
        assert first in terminal.wait_for("--max-tokens")
        terminal.wait_for("> ")
        terminal.type("\x1b[A!\n")
        assert second in terminal.wait_for("--max-tokens")
        terminal.wait_for("> ")
        assert terminal.end() == 0


@in_a_terminal
def test_ctrl_c_stops_an_answer_and_not_the_chat(isobatch):
    endless = ["--config", "max_position_embeddings=1000000", "--logit-bias", '{"218": 99}']
    with Terminal(isobatch, "--random-weights", "--device", "cpu", *endless) as terminal:
        for _ in range(2):
            terminal.type("a\n")
            # The escape character is spelled out.
            terminal.wait_for("\\x1B\\x1B")
            os.write(terminal.descriptor, b"\x03")
            terminal.wait_for("> ")
        assert terminal.end() == 0


def test_a_template_and_a_system_message_can_be_given(isobatch, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}"
    )
    flags = ["--chat-template", tmp_path / "t.jinja", "--system", "S"]
    own = [{"role": "developer", "content": "D"}, {"role": "user", "content": "U"}]
    results = isobatch.answer("tokenize", MODEL, [{"prompt": "U"}, {"messages": own}], *flags)
    assert [result["text"] for result in results] == ["system:S user:U ", "system:D user:U "]
    (scored,) = isobatch.answer("score", MODEL, [{"prompt": "U"}], *flags, *FLAGS[:3])
    assert scored["token_ids"] == results[0]["token_ids"]

    (tmp_path / "t.jinja").write_text("{% for %}")
    assert "t.jinja" in isobatch.run("chat", MODEL, *flags, *FLAGS, status=1).stderr


def test_text_that_is_cut_says_so(isobatch):
    arguments = ["generate", MODEL, *FLAGS, "--prompt", "a", "--max-tokens", 2]
    assert "1 of 1 answers reached max_tokens" in isobatch.run(*arguments).stderr
    assert "max_tokens" not in isobatch.run(*arguments, "--stop-token-ids", LETTERS).stderr


def test_vllms_flags_mean_ours(isobatch):
    def run(*flags):
        done = isobatch.run("generate", MODEL, *FLAGS, "--prompt", "a", "--json", *flags)
        return json.loads(done.stdout)

    theirs = "--dtype bfloat16 --max-num-seqs 2 --max_num_batched_tokens 1K -tp 1 --enforce-eager "
    theirs += "--gpu-memory-utilization 0.5 --no-enable-prefix-caching --tool-call-parser hermes "
    theirs += '--revision main --generation-config vllm --hf-overrides {"rms_norm_eps":0.5}'
    ours = ["--dtype", "bf16", "--generation-config", "none", "--config", "rms_norm_eps=0.5"]
    assert run(*theirs.split(), "--max-model-len", 9) == run(*ours, "--max-tokens", 7)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve m --prot 1", "did you mean --port?"),
        ("generate m --max-token 1", "did you mean --max-tokens?"),
        ("generate m --temp 1", "did you mean --temperature?"),
        ("generate m -model m", "did you mean --model?"),
        ("sevre m", "did you mean serve?"),
        ("serve m --tensor-parallel-size 2", "is not supported, only 1"),
        ("serve m --gpu-memory-utilization 90", "above 0 and at most 1"),
        ("serve m --hf-overrides a", "needs a JSON object"),
    ],
)
def test_a_wrong_word_is_named(isobatch, arguments, words):
    assert words in isobatch.run(*arguments.split(), status=2).stderr


@pytest.mark.parametrize(
    "command", ["generate", "chat", "score", "tokenize", "verify", "bench", "serve"]
)
def test_each_commands_help_has_an_example(isobatch, command):
    assert f"For example:\n  isobatch {command} " in isobatch.run(command, "--help").stdout
