"""Files of requests as people have them give the clean file's results, or name the cause."""

import array
import fcntl
import gzip
import json
import resource
import subprocess
import termios
from pathlib import Path

import pytest

from support.tiny_models import write_model

PROMPTS = ['é "]}, 🦀\\', "  [1] 漢字 "]
OBJECTS = [{"prompt": prompt} for prompt in PROMPTS]
A, B = (json.dumps(each, ensure_ascii=False) for each in OBJECTS)
P, Q = PROMPTS
JSON_FILES = {
    "mark": f"\ufeff{A}\n{B}\n",
    "crlf": f"{A}\r\n{B}\r\n",
    "cr": f"{A}\r{B}\r",
    "blanks": f"\n \n{A}\n\r\n\t{B}",
    "joined": f"{A}\n\ufeff{B}\n\n",
    "array": f"[{A},{B}]",
    "indented": "\ufeff\n" + json.dumps(OBJECTS, indent=2).replace("\n", "\r\n") + "\r\n",
    "joined arrays": f"[{A}]\n[]\n\ufeff[\n{B},\n]\n",
}
TEXT_FILES = [f"{P}\n{Q}\n", f"\ufeff{P}\r\n \r\n{Q}", f"\n{P}\r{Q}\r", f"{A}\n{B}", f"[{A},{B}]"]
ENCODINGS = ["utf-8", "utf-16", "utf-16-le", "utf-16-be"]


def parse(output):
    return [json.loads(line) for line in output.split("\n") if line]


@pytest.fixture
def read(isobatch, chat_model, tmp_path):
    def run(content, name="requests.jsonl", status=0):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = ["--model", chat_model, "--input", tmp_path / name]
        return isobatch.run("tokenize", *arguments, status=status)

    return run


def assert_clean(output, prompts=PROMPTS):
    assert [(result["id"], result["text"]) for result in parse(output)] == [
        (index, f"<|bos|>{prompt}") for index, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("layout", JSON_FILES)
def test_json_as_editors_save_it(read, layout):
    for encoding in ENCODINGS:
        assert_clean(read(JSON_FILES[layout].encode(encoding)).stdout)


@pytest.mark.parametrize("content", TEXT_FILES)
def test_a_text_file_holds_a_prompt_a_line_unless_it_is_json(read, content):
    for encoding in ENCODINGS:
        assert_clean(read(content.encode(encoding), "PROMPTS.TXT").stdout)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf16_in_other_scripts_is_not_misread(read, encoding):
    assert_clean(read("一二\n三\n".encode(encoding), "a.txt").stdout, ["一二", "三"])
    russian = "Привет\nмир\n".encode(encoding)  # which is also valid UTF-8
    for content in (russian, b"Hello\n" + "again\n".encode(encoding)):
        done = read(content, "a.txt", status=1)
        assert "save it as UTF-8" in done.stderr
        assert done.stdout == ""


def test_prompts_may_begin_with_brackets(read):
    for prompt in ("[INST] Hi", "{name} is", "[ ] Buy milk"):
        assert_clean(read(prompt, "prompts.txt").stdout, [prompt])


def unread_bytes(pipe):
    count = array.array("i", [0])
    fcntl.ioctl(pipe, termios.FIONREAD, count)
    return count[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_array_streams_even_a_byte_at_a_time(isobatch, chat_model, encoding):
    whole = f"\ufeff [ {A},\n{B}]".encode(encoding)
    command = [isobatch.path, "tokenize", "--model", chat_model]
    closing = len(whole) - (1 if encoding == "utf-8" else 2)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        for byte in whole[:closing]:
            job.stdin.write(bytes([byte]))
            while unread_bytes(job.stdin) and job.poll() is None:
                pass
        assert_clean((job.stdout.readline() + job.stdout.readline()).decode())
        job.communicate(whole[closing:])
    assert job.returncode == 0


@pytest.mark.heavy
@pytest.mark.parametrize(("opening", "ending"), [("", "\n"), ("[", ",")])
def test_memory_does_not_grow_with_the_requests(isobatch, chat_model, tmp_path, opening, ending):
    request = json.dumps({"id": "x" * 1000, "prompt_token_ids": [1], "max_tokens": 1}) + ending
    command = [isobatch.path, "generate", "--model", chat_model, "--output", tmp_path / "out"]
    with subprocess.Popen([*command, "--threads", "1"], stdin=subprocess.PIPE, text=True) as job:
        peaks = []
        for part in (opening + request * 1000, request * 10000):
            print(part, end="", file=job.stdin, flush=True)
            status = Path(f"/proc/{job.pid}/status").read_text()
            peaks.append(int(status.split("VmHWM:")[1].split()[0]))
        job.communicate("]" if opening else "")
    assert job.returncode == 0
    assert peaks[1] - peaks[0] < 3000  # KiB, of the 10,000 that went through


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (A.encode("utf-32"), "UTF-32"),
        (gzip.compress(A.encode(), mtime=0), "zcat"),
        (f"[{A},\n{B}", "not closed after item 2"),
        (f'[{A},\n{{"prompt": "a}},\n{B}]', "line 2: not valid JSON"),
        (f"[{A}, 7, {B}]", "item 2: a request must be a JSON object"),
        ("\n\n{", "line 3: not valid JSON"),
        ("Hello", "must be named *.txt"),
        ('{"prompt": "\ud800"}'.encode("utf-16", "surrogatepass"), "line 1: not valid JSON"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, words):
    assert words in read(content, status=1).stderr


def test_looking_ahead_for_text_hides_no_failure(isobatch, tmp_path):
    write_model(tmp_path, "mamba2")
    options = dict(
        stdin=gzip.compress(A.encode()), env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    )
    assert "zcat" in isobatch.run("score", "--model", tmp_path, status=1, **options).stderr


def test_a_prompt_in_another_encoding_fails_alone(read):
    first, second = parse(read("café\ntea".encode("cp1252"), "a.txt", status=1).stdout)
    assert (first["error"], second["text"]) == ("line 1: not valid UTF-8", "<|bos|>tea")


def test_a_path_that_is_no_file_is_named(isobatch, chat_model, tmp_path):
    arguments = ["tokenize", "--model", chat_model, "--input"]
    assert "absent: No such file" in isobatch.run(*arguments, tmp_path / "absent", status=1).stderr
    assert "Is a directory" in isobatch.run(*arguments, tmp_path, status=1).stderr


def batch_line(url="/v1/chat/completions", **body):
    return {"custom_id": url, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}


def test_an_openai_batch_is_answered_by_custom_id(isobatch, chat_model):
    hello = [{"role": "user", "content": "Hi"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    batch = [
        batch_line(messages=parts, max_completion_tokens=5, n=2, logprobs=True, top_logprobs=2),
        batch_line("/v1/completions", prompt="Hi", max_tokens=4),
    ]
    ours = [
        {"id": batch[0]["url"], "messages": hello, "max_tokens": 5, "n": 2, "top_logprobs": 2},
        {"id": batch[1]["url"], "prompt": "Hi", "max_tokens": 4},
    ]
    expected = isobatch.answer("generate", chat_model, ours, "--seed", 1)
    assert isobatch.answer("generate", chat_model, batch, "--seed", 1, "--chat") == expected

    flags = ["--ignore-eos", "--config", "max_position_embeddings=300"]
    (endless,) = isobatch.answer("generate", chat_model, [batch_line(messages=hello)], *flags)
    assert endless["prompt_tokens"] + len(endless["token_ids"]) == 300


def test_what_a_batch_cannot_honour_fails_alone(isobatch, chat_model):
    hello = [{"role": "user", "content": "Hi"}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    lines = {
        "url must be": batch_line("/v1/embeddings", input="a"),
        "method must be": batch_line(messages=hello) | {"method": "GET"},
        '"prompt"': batch_line(messages=hello) | {"prompt": "a"},
        "body must be": batch_line() | {"body": None},
        "response_format": batch_line(messages=hello, response_format={"type": "yaml"}),
        "stream": batch_line(messages=hello, stream=True),
        "ignores them": batch_line(messages=hello, tools=tools),
        "echo": batch_line("/v1/completions", prompt="a", echo=True),
        "one prompt": batch_line("/v1/completions", prompt=["a", "b"]),
    }
    results = isobatch.answer("generate", chat_model, lines.values(), status=1)
    for (words, line), result in zip(lines.items(), results, strict=True):
        assert result["id"] == line["custom_id"]
        assert words in result["error"]


@pytest.mark.parametrize("content", ["", " \n\r\n", "\ufeff", "[]\n"])
def test_an_empty_input_is_named(read, content):
    assert "requests.jsonl holds no requests" in read(content, status=1).stderr


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("before", "after", "words"),
    [("```json\n", "\n```\n", "remove the Markdown fence"), ("// mine\n", "", "has no comments")],
)
def test_an_array_after_other_text_is_named(read, indent, before, after, words):
    done = read(before + json.dumps(OBJECTS, indent=indent) + after, status=1)
    first, second, *_ = parse(done.stdout)
    assert words in first["error"]
    assert "must begin the file" in second["error"]
    assert "*.txt" not in done.stdout


IDS = ["19.99", "1180591620717411303424", "1e999", "-0.0", r'"\ud800"', '{"a":[0.10,null]}', "null"]


def test_an_id_is_given_back_as_it_was_written(read):
    lines = read("".join(f'{{"prompt": "a", "id": {id}}}\n' for id in IDS)).stdout.splitlines()
    assert [line.split(', "token_ids"')[0] for line in lines] == [f'{{"id": {id}' for id in IDS]


@pytest.mark.parametrize("key", ["id", "custom_id"])
def test_an_error_stays_under_its_id(read, key):
    lines = [
        b'{"prompt": "a", "prompt": "b", "KEY": "mine"}',
        b'{"x": ' + b"[" * 3000 + b"]" * 3000 + b', "KEY": "mine"}',
        b'{"prompt": "\xff", "KEY": "mine"}',
        b'{"temperature": NaN, "KEY": "mine"}',
        b'{"x": {"KEY": "inner"}, "KEY": "mine", "prompt": "cut',
        b'{"KEY": "mine", "prompt": "a"},',
    ]
    results = parse(read(b"\n".join(lines).replace(b"KEY", key.encode()), status=1).stdout)
    assert [(result["id"], "error" in result) for result in results] == [("mine", True)] * 6


def answer_around_a_long_request(isobatch, model, n_mib, separator="\n", **options):
    command = [isobatch.path, "tokenize", "--model", model]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    opening, closing = ("[", "]") if separator == "," else ("", "")
    with subprocess.Popen(command, **pipes, **options) as job:
        job.stdin.write(f'{opening}{A}{separator}{{"x": {{"id": 5}}, "prompt": "'.encode())
        for _ in range(n_mib):
            job.stdin.write(b'{\\"id\\":' * (1 << 17))
        output, _ = job.communicate(f'", "id": [1, 2]}}{separator}{B}{closing}'.encode())
    first, long, last = parse(output.decode())
    assert (job.returncode, first["id"], long["id"], last["id"]) == (1, 0, [1, 2], 2)
    assert last["text"] == f"<|bos|>{Q}"
    return long["error"]


@pytest.mark.heavy
def test_a_request_over_the_limit_fails_alone(isobatch, chat_model):
    error = answer_around_a_long_request(isobatch, chat_model, 258)
    assert error == "line 2: the request is longer than 256 MiB"


@pytest.mark.heavy
@pytest.mark.parametrize("separator", ["\n", ","])
def test_a_request_that_memory_cannot_hold_fails_alone(isobatch, chat_model, separator):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (24 << 20, 24 << 20))

    error = answer_around_a_long_request(isobatch, chat_model, 40, separator, preexec_fn=limit)
    assert error.endswith(" 2: out of memory")
