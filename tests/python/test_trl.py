"""GRPO through TRL: on-policy to the bit, and repeatable."""

import re

import pytest

from support import tiny_models
from support.device import DEVICE

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def train(text_model, tmp_path, monkeypatch):
    """Gives the completions of each step, the trainer's gaps from the sampler, and its log."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets
    import transformers
    import trl

    from isobatch.trl import GRPOTrainer

    monkeypatch.setattr(GRPOTrainer, "_send_telemetry", lambda _: None)

    def run(n_steps, peft_config=None, resume=None, **changes):
        rollouts, gaps = [], []

        def likes_low_ids(completion_ids, **_):
            rollouts.append(completion_ids)
            return [sum(token < 100 for token in ids) / 8 for ids in completion_ids]

        class Watched(GRPOTrainer):
            def _compute_loss(self, model, inputs):
                self.inputs = inputs
                return super()._compute_loss(model, inputs)

            def _get_per_token_logps_and_entropies(self, *args, **keys):
                found = super()._get_per_token_logps_and_entropies(*args, **keys)
                if found[0].requires_grad and "sampling_per_token_logps" in self.inputs:
                    gap = found[0] - self.inputs["sampling_per_token_logps"]
                    gaps.append(gap[self.inputs["completion_mask"] == 1].abs().max().item())
                return found

        settings = dict(
            output_dir=tmp_path,
            max_steps=n_steps,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            num_generations=8,
            max_completion_length=8,
            temperature=0.9,
            learning_rate=2e-3,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
            bf16=DEVICE != "cpu",
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(text_model, eos_token="<|end|>")
        trainer = Watched(
            tiny_models.load_reference(text_model),
            likes_low_ids,
            trl.GRPOConfig(**settings | changes),
            datasets.Dataset.from_dict({"prompt": ["a", "longer one", "b c", "d"]}),
            processing_class=tokenizer,
            peft_config=peft_config,
            llm_options=dict(dtype="bf16", cache_tokens=2048),
        )
        trainer.train(resume_from_checkpoint=resume)
        return rollouts, gaps, trainer.state.log_history[:-1]

    return run


def test_the_reward_rises_with_every_ratio_at_one(train):
    rollouts, gaps, log = train(12)
    assert gaps == [0] * 24
    assert len({tuple(ids) for ids in rollouts[0]}) == 16
    assert log[-1]["reward"] > log[0]["reward"] + 0.2


def test_a_seed_repeats_a_run_even_from_a_checkpoint(train, tmp_path):
    assert train(2)[0] == train(2)[0]
    in_order = dict(shuffle_dataset=False)  # TRL shuffles anew when it resumes
    rollouts = train(3, save_strategy="steps", save_steps=2, **in_order)[0]
    assert train(3, resume=str(tmp_path / "checkpoint-2"), **in_order)[0] == rollouts[2:]
    assert train(1, seed=1, **in_order)[0] != rollouts[:1]


@pytest.mark.parametrize("has_lora", [False, True])
def test_the_divergence_from_the_reference_starts_at_exactly_zero(train, has_lora):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=64) if has_lora else None
    _, gaps, log = train(2, config, beta=0.1, use_vllm=True)
    assert gaps == [0] * 4
    assert log[0]["kl"] == 0 < log[1]["kl"]


def test_filtered_samples_report_no_logprobs_and_unknown_settings_are_refused(train):
    rollouts, gaps, _ = train(1, top_k=1)
    assert (len({tuple(ids) for ids in rollouts[0]}), gaps) == (2, [])
    with pytest.raises(NotImplementedError, match="num_beams"):
        train(1, generation_kwargs={"num_beams": 2})


def test_a_regex_holds_in_every_completion(train, text_model):
    import transformers

    rollouts, gaps, _ = train(
        1, vllm_structured_outputs_regex="[a-f]{2,3}!", use_vllm=True, top_k=5
    )
    texts = transformers.AutoTokenizer.from_pretrained(text_model).batch_decode(
        [ids[:-1] for ids in rollouts[0]]
    )
    assert all(re.fullmatch("[a-f]{2,3}!", text) for text in texts), texts
    assert (len(set(texts)) > 4, gaps) == (True, [])


def test_noise_that_sampling_would_pass_over_is_refused(train):
    with pytest.raises(NotImplementedError, match="neftune_noise_alpha"):
        train(1, neftune_noise_alpha=5)
