"""CSV and TSV in and out, and --prompt-key. Python's csv module is the reference."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

from support.jobs import Job

MODEL = Path(__file__).with_name("first_release") / "model"
FLAGS = ("--random-weights", "--device", "cpu", "--max-tokens", 3)
PARTS = ["a", "é 你", ",", ";", "\t", '"', '""', "\n", "\r\n", " ", "007", "|", "\\"]
ROWS = [["Id", "Text", "seed"], ["a", "Hello, you", "x"], ["b", 'two\n"lines"', ""]]


def spell(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read_table(path, **dialect):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, strict=True, **dialect))


@pytest.fixture
def tokenize(isobatch, tmp_path):
    def run(data, *flags, name="in.csv", status=0):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        arguments = ["tokenize", "--model", MODEL, "--input", tmp_path / name, *flags]
        done = isobatch.run(*arguments, status=status)
        return [json.loads(line) for line in done.stdout.split("\n") if line], done.stderr

    return run


def prompts_of(results):
    return [result["text"].removeprefix("<|bos|>") for result in results]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_random_rows_come_back_unchanged(tokenize, delimiter, quoting):
    rng = random.Random(0)
    names = ["note", "Text", "max_tokens", "two\nlines"]
    rows = [["".join(rng.choices(PARTS, k=rng.randrange(5))) for _ in names] for _ in range(300)]
    rows = [[row[0], row[1] + "x", *row[2:]] for row in rows]
    data = spell([names, *rows], delimiter=delimiter, quoting=quoting)
    results, _ = tokenize(data, "--prompt-key", "text")
    assert [result["input"] for result in results] == [
        dict(zip(names, r, strict=True)) for r in rows
    ]
    assert prompts_of(results) == [row[1] for row in rows]


@pytest.mark.parametrize(
    "data",
    [
        spell(ROWS).encode("utf-8-sig"),
        spell(ROWS, delimiter="\t").encode("utf-16"),
        spell(ROWS, lineterminator="\r\n").replace("\r\n", "\r"),
        spell(ROWS).rstrip(),
        "sep=;\r\n" + spell(ROWS, delimiter=";"),
        "Reviews of 2026,,\r\n,,\r\n" + spell([ROWS[0], [], ["", "", ""], *ROWS[1:], [" "]]),
        'Id, Text, seed\na, "Hello, you", x\nb, "two\n""lines"""\n',
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(tokenize, data):
    clean, _ = tokenize(spell(ROWS), "--prompt-key", "text")
    assert [result["id"] for result in clean] == ["a", "b"]
    assert tokenize(data, "--prompt-key", "text")[0] == clean


def test_one_column_has_no_delimiter_and_a_quote_inside_a_cell_is_text(tokenize):
    results, _ = tokenize('prompt\nHello, you; me\n"a,b"\na 5" disk\n')
    assert prompts_of(results) == ["Hello, you; me", "a,b", 'a 5" disk']


def test_columns_without_a_name_of_their_own_are_kept(tokenize):
    (result,), _ = tokenize(",text,a,a\n1,2,3,4\n", "--prompt-key", "text")
    assert result["input"] == {"(column 1)": "1", "text": "2", "a": "3", "a(column 4)": "4"}


def test_without_a_prompt_key_columns_are_settings(isobatch, tmp_path):
    (tmp_path / "in.csv").write_text(
        "ID,Prompt,Max Tokens,seed,ignore_eos\n007,1,2,5,TRUE\nb,c,,6,\n"
    )
    requests = [
        {"id": "007", "prompt": "1", "max_tokens": 2, "seed": 5, "ignore_eos": True},
        {"id": "b", "prompt": "c", "seed": 6},
    ]
    done = isobatch.run("generate", "--model", MODEL, "--input", tmp_path / "in.csv", *FLAGS)
    expected = isobatch.answer("generate", MODEL, requests, *FLAGS)
    assert list(map(json.loads, done.stdout.split("\n")[:-1])) == expected


def test_json_comes_back_as_it_was_written(isobatch):
    chat = [{"role": "user", "content": "a"}]
    lines = ['{"Q": "a", "n": "no setting", "price": 19.90}', json.dumps({"q": chat}), '{"x": 1}']
    arguments = ["generate", "--model", MODEL, "--prompt-key", "q", *FLAGS]
    written = isobatch.run(*arguments, stdin="\n".join(lines), status=1).stdout.split("\n")[:-1]
    assert all(out.endswith(f'"input": {line}}}') for out, line in zip(written, lines, strict=True))
    assert [json.loads(line).get("error") for line in written] == [
        None,
        None,
        'line 3: --prompt-key: there is no key "q", or several',
    ]


@pytest.mark.parametrize(
    ("data", "n_results", "words"),
    [
        ("a,b\n1,2\n", 0, 'no column "prompt": name the prompt\'s with --prompt-key'),
        ("prompt,label\na,b\n", 1, "--prompt-key"),
        ("prompt,id\na,b,c\nd,e\n", 2, "line 2: the row has more cells than the header"),
        ('prompt,id\na,b\n"c,d\ne,f\n', 1, "line 3: a quoted cell is not closed"),
        ('prompt,id\n"a" b,c\n', 0, "line 2: text follows a quoted cell's last quote"),
        ("prompt,id\né,b\nc,d\n".encode("cp1252"), 2, "line 2: not valid UTF-8: save the table as"),
        ("prompt,id\n", 0, "holds no requests"),
        (b"PAR1\x15\x04", 0, "pandas.read_parquet"),
    ],
)
def test_what_cannot_be_read_is_named(tokenize, data, n_results, words):
    results, message = tokenize(data, status=1)
    assert (len(results), words in message) == (n_results, True), message


def test_parquet_is_no_output(tokenize, tmp_path):
    assert "to_parquet" in tokenize("prompt\na", "--output", tmp_path / "a.parquet", status=2)[1]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ";"), ("out.tsv", "\t")])
def test_a_written_table_holds_the_rows_and_their_results(isobatch, tmp_path, name, delimiter):
    (tmp_path / "in.csv").write_text(spell([*ROWS, ["c", "", "y"]], delimiter=";"), newline="")
    arguments = ["generate", "--model", MODEL, "--input", tmp_path / "in.csv", "--seed", 1, *FLAGS]
    arguments += ["--prompt-key", "text", "--allowed-token-ids", "4,14,29,67,200,201"]
    lines = isobatch.run(*arguments, status=1).stdout.split("\n")[:-1]
    isobatch.run(*arguments, "--output", tmp_path / name, status=1)
    rows = read_table(tmp_path / name, delimiter=delimiter)
    for row, result in zip(rows, map(json.loads, lines), strict=True):
        assert {column: row[column] for column in ROWS[0]} == result["input"]
        for key in ("text", "finish_reason", "error", "seed", "fingerprint"):
            assert row[f"result_{key}"] == str(result.get(key, ""))
        assert float(row["result_logprob"] or 0) == sum(result.get("logprobs", []))


def test_no_cell_becomes_a_formula(tokenize, tmp_path):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "-1+2", "-"]
    rows = [["=name", "prompt"], *([cell, "a"] for cell in [*cells, "-1.5", "a=b"])]
    tokenize(spell(rows), "--prompt-key", "prompt", "--output", tmp_path / "out.csv")
    written = [row["'=name"] for row in read_table(tmp_path / "out.csv")]
    assert written == [*(f"'{cell}" for cell in cells), "-1.5", "a=b"]


def test_a_scored_row_sums_its_completion(isobatch, tmp_path):
    requests = [{"prompt": "ab", "completion": "cde"}, {"prompt": "abc"}]
    first, second = isobatch.answer("score", MODEL, requests, *FLAGS)
    isobatch.answer("score", MODEL, requests, *FLAGS, "--output", tmp_path / "out.csv")
    sums = [float(row["logprob"]) for row in read_table(tmp_path / "out.csv")]
    assert sums == [sum(first["logprobs"][-3:]), sum(second["logprobs"][1:])]


@pytest.fixture
def job(isobatch, tmp_path):
    made = Job(isobatch, MODEL, tmp_path, [])
    made.input, made.output = tmp_path / "in.csv", tmp_path / "out.csv"
    made.journal = tmp_path / "out.csv.resume"
    made.input.write_text(spell([*ROWS, ["c", "", "\n\n"], ["d", "é", '"']]), newline="")
    made.arguments = ["generate", "--model", MODEL, "--input", made.input, "--prompt-key", "text"]
    made.arguments += [*FLAGS, "--n", 2, "--threads", 1]
    return made


def test_a_table_cut_anywhere_resumes_to_the_unbroken_file(job):
    job.run("--seed", 1)
    whole, journal = job.output.read_bytes(), job.journal.read_bytes()
    rng = random.Random(0)
    breaks = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [1, *breaks, *rng.sample(range(len(whole)), 12)]:
        job.output.write_bytes(whole[:cut] + bytes(rng.choice([0, 50])))
        job.journal.write_bytes(journal[: rng.choice([len(journal), rng.randrange(len(journal))])])
        job.run("--seed", 1, "--resume")
        assert (job.output.read_bytes(), job.journal.read_bytes()) == (whole, journal), cut


def test_rows_that_the_journal_lost_are_checked_with_their_own_seeds(job):
    job.run()
    whole = job.output.read_bytes()
    job.journal.write_bytes(b"")
    job.run("--resume")
    assert job.output.read_bytes() == whole


@pytest.mark.parametrize(
    ("old", "new"), [(b'you"', b"you"), (b"Hello", b"Hullo"), (b'"Id"', b"Id")]
)
def test_an_edited_table_is_left_as_it_is(job, old, new):
    job.run("--seed", 1)
    job.output.write_bytes(job.output.read_bytes().replace(old, new, 1))
    job.refusal("--seed", 1)
