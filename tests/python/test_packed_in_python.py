"""LLM on quantised safetensors."""

import pytest

from isobatch import SamplingParams
from support import made_packed, tiny_models
from support.llms import open_llm

GREEDY = SamplingParams(temperature=0, max_tokens=6)


def test_experts_stay_quantised_and_a_batch_changes_no_bit(tmp_path):
    sizes = dict(vocab_size=64, num_hidden_layers=1)
    source = tiny_models.write_model(tmp_path / "source", "qwen3-moe", tiny_models.ROUND, **sizes)
    packed, _ = made_packed.write(source, tmp_path, made_packed.Gptq(group=64))
    prompts = [list(range(length)) for length in (1, 7, 40)]
    with open_llm(packed, device="cpu", quantization="gptq_marlin", no_prefix_cache=True) as llm:
        assert llm._model.info.weight_bytes < 1.15 * (packed / "model.safetensors").stat().st_size
        together = [result.logprobs for result in llm.generate(prompts, GREEDY)]
        assert together == [llm.generate([prompt], GREEDY)[0].logprobs for prompt in prompts]
        with pytest.raises(NotImplementedError, match="is quantised in its file"):
            llm.update_weights(source)
    with pytest.raises(NotImplementedError, match="the model's quant_method is 'gptq'"):
        open_llm(packed, quantization="awq")
