"""Seeded requests of every kind, against the harness's own back end for transformers."""

import json
import logging
import random
import shutil

import pytest
from transformers import AutoConfig, AutoTokenizer

from support import made_tokenizers, tiny_models
from support.llms import open_llm, saying

CONTEXT = 48
TEMPLATE = """{% for message in messages %}
{%- if message.role == 'system' and strict %}{{ raise_exception('no system') }}{% endif -%}
<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant\n{{ 0 if enable_thinking is false }}{% endif %}"""
WORDS = ["the", " fish", " é", "\n", " ", "12", "<|end|>", "<|bos|>", "🦀"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One model whose tokenizer adds a BOS, and one that, as Qwen's, has it only in its config."""
    root = tmp_path_factory.mktemp("harness")
    sizes = dict(vocab_size=259, max_position_embeddings=CONTEXT, bos_token_id=5, eos_token_id=6)
    tiny_models.write_model(root / "bos", "llama3", **sizes)
    made_tokenizers.save(root / "bos", template=TEMPLATE, vocab_size=259)
    shutil.copytree(root / "bos", root / "none")
    for name, change in {
        "tokenizer.json": {"post_processor": None},
        "tokenizer_config.json": {"bos_token": None},
    }.items():
        path = root / "none" / name
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return root


@pytest.fixture(scope="module")
def open_pair(folders):
    pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    from isobatch.lm_eval import IsobatchLM

    def both(name="bos", **options):
        common = dict(pretrained=str(folders / name), device="cpu", dtype="float32", **options)
        return IsobatchLM(**common, cache_tokens=1024), HFLM(**common, batch_size=1)

    return both


def ask(model, kind, all_arguments):
    from lm_eval.api.instance import Instance

    requests = [Instance(kind, {}, arguments, 0) for arguments in all_arguments]
    return getattr(model, kind)(requests, disable_tqdm=True)


def run_past_plain_stops(monkeypatch):
    """Makes hf think on, as it does beside an unfinished neighbour. It still cuts its answers."""
    from lm_eval.models import huggingface, utils_hf

    def criteria(tokenizer, stops, *sizes):
        return utils_hf.stop_sequences_criteria(tokenizer, [s for s in stops if "<|" in s], *sizes)

    monkeypatch.setattr(huggingface, "stop_sequences_criteria", criteria)


def text(draw, most_words):
    return "a" * (draw.random() < 0.7) + "".join(draw.choices(WORDS, k=draw.randint(1, most_words)))


@pytest.mark.parametrize("name", ["bos", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(add_bos_token=False, max_length=20, think_end_token=70, trust_remote_code=True),
        dict(add_bos_token=True, think_end_token="e", revision="main"),
    ],
    ids=["defaults", "short", "bos"],
)
def test_seeded_requests_agree(open_pair, name, options, monkeypatch):
    ours, theirs = open_pair(name, **options)
    if "think_end_token" in options:
        run_past_plain_stops(monkeypatch)
    assert (ours.prefix_token_id, ours.eot_token_id) == (
        theirs.prefix_token_id,
        theirs.eot_token_id,
    )
    draw = random.Random(name)
    pairs = [("b" + text(draw, 25) if i % 4 else "", "c" + text(draw, 2)) for i in range(24)]
    for got, expected in zip(
        *(ask(m, "loglikelihood", pairs) for m in (ours, theirs)), strict=True
    ):
        assert got == (pytest.approx(expected[0], abs=1e-3), expected[1])

    texts = [(text(draw, 60),) for _ in range(6)]
    expected = ask(theirs, "loglikelihood_rolling", texts)
    assert ask(ours, "loglikelihood_rolling", texts) == pytest.approx(expected, abs=2e-3)

    def settings():
        until = draw.sample(["e", "\n", "<|start|>", "t", "a"], draw.randint(0, 2))
        limit = {draw.choice(["max_gen_toks", "max_new_tokens"]): draw.randint(1, 16)}
        return {"until": until} | limit | draw.choice([{}, {"repetition_penalty": 1.7}])

    prompts = [(text(draw, 25), settings()) for _ in range(12)]
    assert ask(ours, "generate_until", prompts) == ask(theirs, "generate_until", prompts)


@pytest.mark.parametrize(
    "options", [{}, dict(enable_thinking=False, chat_template_args={"strict": 1})]
)
def test_chats_agree_and_a_prefill_is_continued_as_written(open_pair, options):
    ours, theirs = open_pair(**options)
    talk = [{"role": "system", "content": "Be"}, {"role": "user", "content": "<|end|>é"}]
    assert ours.apply_chat_template(talk) == theirs.apply_chat_template(talk)
    for start in ("Code:\n", "s", ""):
        begun = [*talk, {"role": "assistant", "content": start}]
        expected = theirs.apply_chat_template(begun, add_generation_prompt=False)
        assert ours.apply_chat_template(begun, add_generation_prompt=False) == expected
        assert expected.endswith(f"assistant\n{start}")


def test_a_context_that_is_cut_gives_a_warning(open_pair, caplog, monkeypatch):
    ours, _ = open_pair()
    monkeypatch.setattr(logging.getLogger("lm_eval"), "propagate", True)
    ask(ours, "loglikelihood", [("a" * (CONTEXT - 1), "b")])
    assert "Truncating" not in caplog.text
    ask(ours, "loglikelihood", [("a" * CONTEXT, "b")])
    ask(ours, "generate_until", [("a" * CONTEXT, {"max_gen_toks": 2})])
    assert caplog.text.count("exceeds model's maximum length") >= 2


def test_the_results_say_what_ran_and_the_cache_key_covers_the_template(
    open_pair, folders, tmp_path
):
    from isobatch.lm_eval import IsobatchLM

    ours, _ = open_pair()
    info = ours.get_model_info()
    assert (info["model_device"], info["model_dtype"]) == ("cpu", "f32")
    assert info["model_fingerprint"] == ours.llm.fingerprint
    assert ours.chat_template(True) == AutoTokenizer.from_pretrained(folders / "bos").chat_template
    other = shutil.copytree(folders / "bos", tmp_path / "other")
    made_tokenizers.save(other, template=TEMPLATE + " ", vocab_size=259)
    options = dict(device="cpu", dtype="f32", cache_tokens=64)
    changed = [IsobatchLM(str(other), **options), IsobatchLM(ours.llm, enable_thinking=False)]
    assert {one.llm.fingerprint for one in changed} == {ours.llm.fingerprint}
    assert len({one.tokenizer_name for one in (ours, *changed)}) == 3
    assert IsobatchLM(ours.llm, max_model_len=9).max_length == 9


@pytest.mark.parametrize("stated", [{"max_position_embeddings": 5000}, {}])
def test_a_multimodal_model_has_the_length_of_its_text_part(tmp_path, stated):
    pytest.importorskip("lm_eval")
    from lm_eval.models.utils import resolve_max_length

    from isobatch.lm_eval import IsobatchLM

    sizes = dict(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    tiny_models.edit_json(tmp_path / "config.json", model_type="gemma3", text_config=sizes | stated)
    ours = IsobatchLM(open_llm(tmp_path, device="cpu", random_weights=True))
    assert ours.max_length == resolve_max_length(AutoConfig.from_pretrained(tmp_path))


def task_saying(model, words):
    """A task's keys under which the model says these tokens, none twice."""
    ids = model.tok_encode(words, add_special_tokens=False)
    return saying(ids) | dict(max_gen_toks=len(ids))


@pytest.mark.parametrize("end", ["/", "<|start|>"])
def test_thinking_is_left_out_and_a_tasks_stops_do_not_end_it(open_pair, end):
    ours, _ = open_pair(think_end_token=end)
    keys = task_saying(ours, f"a\nb{end}cd.e") | {"until": ["\n", "."]}
    assert ask(ours, "generate_until", [("x", keys)]) == ["cd"]


def test_a_tasks_end_tokens_add_to_the_models_unless_it_ignores_those(open_pair):
    ours, _ = open_pair()
    own_end = ours.llm.detokenize([6])
    (last,) = ours.tok_encode("d", add_special_tokens=False)
    keys = task_saying(ours, f"a{own_end}b<|end|>cde") | {"stop_token_ids": [last]}
    answers = ask(ours, "generate_until", [("x", keys), ("x", keys | {"ignore_eos": True})])
    assert answers == [f"a{own_end}", f"a{own_end}bcd"]
