"""The back end, through the real lm-evaluation-harness on local tasks."""

import json
import sys

import pytest

from isobatch import SamplingParams
from support.device import DEVICE
from support.llms import open_llm

DOCS = [
    {"question": "Count: " + "one two " * n, "choices": ["three", "a", "four five"], "label": n % 3}
    for n in (1, 2, 3, 9, 20)
]
TASKS = dict(
    choice=dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="label"),
    rolling=dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="question"),
    until=dict(
        output_type="generate_until",
        doc_to_target="{{choices[0]}}",
        generation_kwargs=dict(until=["e", "\n"], max_gen_toks=20, do_sample=False),
    ),
)


@pytest.fixture(scope="module")
def tasks_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "docs.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in DOCS))
    source = dict(data_files=dict(test=str(folder / "docs.jsonl")), cache_dir=str(folder / "cache"))
    common = dict(dataset_path="json", dataset_kwargs=source, test_split="test")
    for name, keys in TASKS.items():
        task = dict(common, task=name, doc_to_text="question") | keys
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


@pytest.fixture(scope="module")
def evaluate(text_model, tasks_folder):
    with pytest.MonkeyPatch.context() as patch:
        for library in ("HUB", "DATASETS", "EVALUATE"):
            patch.setenv(f"HF_{library}_OFFLINE", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        lm_eval = pytest.importorskip("lm_eval")
        from lm_eval.tasks import TaskManager

        import isobatch.lm_eval  # noqa: F401

        def run(model="isobatch", model_args="cache_tokens=4096", **options):
            evaluated = lm_eval.simple_evaluate(
                model,
                f"pretrained={text_model},max_length=64,prefix_token_id=0,{model_args}",
                tasks=list(TASKS),
                task_manager=TaskManager(include_path=str(tasks_folder), include_defaults=False),
                bootstrap_iters=0,
                **dict(device=DEVICE) | options,
            )
            samples = evaluated["samples"]
            answers = {task: [one["filtered_resps"] for one in samples[task]] for task in TASKS}
            return evaluated["results"], answers

        yield run


def test_scores_do_not_move_with_the_batch_size(evaluate):
    first, *others = (evaluate(batch_size=size) for size in (1, 3, "auto"))
    assert others == [first, first]
    assert all(len(answers) == len(DOCS) for answers in first[1].values())
    _, in_chat = evaluate(apply_chat_template=True, device="cuda:0")  # its command's default
    assert in_chat["choice"] != first[1]["choice"]


def test_answers_match_the_harnesss_own_back_end_for_transformers(evaluate):
    _, ours = evaluate(model_args="dtype=f32", device="cpu")
    _, theirs = evaluate("hf", "dtype=float32", device="cpu")
    assert ours["until"] == theirs["until"]
    for got, expected in zip(ours["rolling"], theirs["rolling"], strict=True):
        assert got == pytest.approx(expected, abs=1e-3)
    for got, expected in zip(ours["choice"], theirs["choice"], strict=True):
        assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
        assert [total for total, _ in got] == pytest.approx([t for t, _ in expected], abs=1e-3)


def test_only_the_greedy_continuation_is_called_greedy(evaluate, llm):
    from isobatch.lm_eval import IsobatchLM

    greedy = llm.generate([4, 5], SamplingParams(temperature=0, max_tokens=3))[0].token_ids
    requests = [(None, [4, 5], greedy), (None, [4, 5], [*greedy[:2], greedy[2] ^ 1])]
    assert [flag for _, flag in IsobatchLM(llm)._loglikelihood_tokens(requests)] == [True, False]


@pytest.mark.usefixtures("evaluate")
def test_the_commands_results_say_what_ran(text_model, tasks_folder, tmp_path, monkeypatch):
    import lm_eval

    from isobatch.lm_eval import _run_harness

    monkeypatch.setattr(lm_eval, "simple_evaluate", lm_eval.simple_evaluate)  # to have it back
    flags = ["--model", "isobatch", "--model_args", f"pretrained={text_model},cache_tokens=1024"]
    flags += ["--tasks", str(tasks_folder / "choice.yaml"), "--output_path", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *flags, "--apply_chat_template"])
    _run_harness()
    (results,) = (json.loads(path.read_text()) for path in tmp_path.rglob("results*.json"))
    llm = open_llm(text_model, device="auto")
    assert results["config"]["device"] == llm.device
    assert results["config"]["model_fingerprint"] == llm.fingerprint
    assert results["chat_template"].startswith("{% for message")
