"""What scripts written for vLLM ask of LLM."""

import asyncio
import dataclasses
import json
import shutil
import threading
import types

import pytest

from isobatch import LLM, SamplingParams, TokensPrompt, _keywords
from support.device import DEVICE
from support.llms import open_llm
from support.tiny_models import edit_json

SHORT = SamplingParams(max_tokens=8, ignore_eos=True)
SEEDED = dataclasses.replace(SHORT, seed=3)
LONG = SamplingParams(n=2000, max_tokens=1000, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "Hi"}]


def test_a_seed_repeats_a_script_and_repeated_prompts_differ(text_model):
    def script(seed):
        with open_llm(text_model, seed=seed) as llm:
            results = llm.generate(["a"] * 3, SHORT) + llm.generate("a", SHORT)
            return [tuple(result.token_ids) for result in results]

    assert script(0) == script(0)
    assert len({*script(0), *script(1), *script(-1)}) == 12


def test_the_usual_keywords_change_no_result(text_model, llm):
    keywords = dict(dtype="auto", tokenizer=text_model, trust_remote_code=True, revision="main")
    keywords |= dict(enforce_eager=True, tensor_parallel_size=1, swap_space=4, quantization=None)
    keywords |= dict(max_num_seqs=2, max_num_batched_tokens=5, enable_prefix_caching=False)
    with LLM(model=text_model, device=DEVICE, gpu_memory_utilization=0.2, **keywords) as ported:
        limits = ported._limits
        assert (limits.max_batch, limits.max_step_tokens, limits.no_prefix_cache) == (2, 5, True)
        (result,) = ported.generate(prompts=["Hello"], sampling_params=SEEDED, lora_request=None)
    assert [result] == llm.generate("Hello", SEEDED)
    assert (result.prompt, result.finished, result.request_id) == ("Hello", True, "0")


@pytest.mark.parametrize(
    ("keywords", "kind"),
    [
        (dict(tensor_parallel_size=2), NotImplementedError),
        (dict(quantization="awq"), NotImplementedError),
        (dict(enable_lora=True), NotImplementedError),
        (dict(hf_overrides=print), NotImplementedError),
        (dict(logprobs_mode="raw_logits"), NotImplementedError),
        (dict(max_modle_len=5), TypeError),
        (dict(max_model_len=10**9), ValueError),
        (dict(gpu_memory_utilization=90), ValueError),
        (dict(max_num_seqs=3, max_batch=4), ValueError),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(text_model, keywords, kind):
    with pytest.raises(kind, match=next(iter(keywords))):
        open_llm(text_model, **keywords)


def test_an_override_may_take_away_the_quantization_config(llm, text_model, tmp_path):
    folder = shutil.copytree(text_model, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with open_llm(folder, hf_overrides={"quantization_config": None}) as plain:
        (result,) = plain.generate("Hello", SEEDED)
    assert result.logprobs == llm.generate("Hello", SEEDED)[0].logprobs


def test_a_revision_joins_a_hub_id():
    assert _keywords.pin("a/b", "v1") == _keywords.pin("a/b@v1", "v1") == "a/b@v1"
    with pytest.raises(ValueError, match="names another"):
        _keywords.pin("a/b@v2", "v1")


def test_max_model_len_is_a_shorter_context(text_model):
    params = dataclasses.replace(SEEDED, max_tokens=None, min_tokens=30)
    short = open_llm(text_model, max_model_len=20)
    overridden = open_llm(text_model, hf_overrides={"max_position_embeddings": 20})
    for llm in (short, overridden):
        (result,) = llm.generate([5] * 12, params)
        assert (llm.max_model_len, len(result.token_ids), result.finish_reason) == (20, 8, "length")
        assert len(llm.score([5] * 20)[0].logprobs) == 20
        with pytest.raises(ValueError, match="20"):
            llm.generate([5] * 20)
        with pytest.raises(ValueError, match="21 tokens"):
            llm.score([5] * 21)


def test_the_cache_keeps_within_its_share_of_memory(text_model, llm):
    n_bytes = 256 * llm._model.info.cache_bytes_per_token
    with (
        open_llm(text_model, cache_tokens=0, kv_cache_memory_bytes=n_bytes) as small,
        pytest.raises(ValueError, match="the cache holds 256"),
    ):
        small.generate([5] * 300)
    info = types.SimpleNamespace(device_bytes=80 * 10**9, weight_bytes=16 * 10**9)
    assert _keywords.cache_bytes(types.SimpleNamespace(info=info), 0.5) == 24 * 10**9
    with pytest.raises(MemoryError, match="gpu_memory_utilization"):
        _keywords.cache_bytes(types.SimpleNamespace(info=info), 0.1)


def test_a_template_and_a_system_message_can_be_given(text_model, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}.{% endfor %}")
    with open_llm(text_model, chat_template=tmp_path / "t.jinja", system="S") as llm:
        assert llm.detokenize(llm.tokenize_chat(MESSAGES)) == "S.Hi."


def test_the_llms_logprobs_mode_is_a_default(text_model, llm):
    cold = dataclasses.replace(SEEDED, temperature=0.5)
    with open_llm(text_model, logprobs_mode="processed_logprobs") as processing:
        for given, meant in ((None, "processed"), ("raw", "raw")):
            results = processing.generate("a", dataclasses.replace(cold, logprobs_mode=given))
            assert results == llm.generate("a", dataclasses.replace(cold, logprobs_mode=meant))


def test_the_tokenizer_and_the_default_params_are_the_models(text_model, tmp_path):
    folder = shutil.copytree(text_model, tmp_path / "model")
    own = dict(temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.1)
    (folder / "generation_config.json").write_text(json.dumps(own | {"max_new_tokens": 5}))
    llm = open_llm(folder)
    assert llm.get_default_sampling_params() == SamplingParams(max_tokens=5, **own)
    assert llm.get_tokenizer().apply_chat_template(MESSAGES)["input_ids"] == llm.tokenize_chat(
        MESSAGES
    )


def test_a_salt_or_a_reset_hides_cached_prefixes(llm):
    def n_cached(**salt):
        prompt = TokensPrompt(prompt_token_ids=list(range(200)), **salt)
        return llm.generate(prompt, SHORT)[0].num_cached_tokens

    n_cached()
    assert n_cached() > 0
    assert n_cached(cache_salt="a") == 0 < n_cached(cache_salt="a")
    assert llm.reset_prefix_cache()
    assert n_cached() == 0 < n_cached()


def test_async_calls_give_what_the_others_give(llm):
    async def stream():
        return [piece async for piece in llm.stream_async("a", SEEDED)]

    async def calls():
        with pytest.raises(ValueError, match="prompt 1"):
            await llm.generate_async([[5], [10**6]])
        generating, chatting = (
            llm.generate_async(["a", "b"], SEEDED),
            llm.chat_async(MESSAGES, SEEDED),
        )
        return await asyncio.gather(generating, chatting, llm.score_async("a", "b"), stream())

    assert asyncio.run(calls()) == [
        llm.generate(["a", "b"], SEEDED),
        llm.chat(MESSAGES, SEEDED),
        llm.score("a", "b"),
        list(llm.stream("a", SEEDED)),
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_a_cancelled_task_cancels_its_requests_and_no_others(llm, monkeypatch, streams):
    engine, steps, has_begun = llm._worker.engine, [], threading.Event()
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: (steps.append(step()), has_begun.set()))

    async def stream():
        return [piece async for piece in llm.stream_async("a", LONG)]

    async def calls():
        doomed = asyncio.create_task(stream() if streams else llm.generate_async("a", LONG))
        other = asyncio.create_task(llm.generate_async("b", SEEDED))
        await asyncio.to_thread(has_begun.wait)
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        return await other

    assert asyncio.run(calls()) == llm.generate("b", SEEDED)
    llm.reset_prefix_cache()  # waits until the engine is idle
    assert len(steps) < 5000  # LONG alone takes 60,000
