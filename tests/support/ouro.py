"""Ouro, which transformers lacks, from the parts of its Llama.

Importing this lets transformers' Auto classes make and load it. It has no cache.
"""

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.llama import modeling_llama as llama


class OuroConfig(transformers.LlamaConfig):
    model_type = "ouro"


class OuroForCausalLM(transformers.LlamaForCausalLM):
    config_class = OuroConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            for name in ("input_layernorm_2", "post_attention_layernorm_2"):
                layer.add_module(name, llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps))
        self.model.early_exit_gate = torch.nn.Linear(config.hidden_size, 1)

    def run_passes(self, token_ids):
        """[pass, batch, token, hidden]"""
        h = self.model.embed_tokens(token_ids)
        rotation = self.model.rotary_emb(h, torch.arange(h.shape[1])[None])
        mask = torch.full((h.shape[1],) * 2, -torch.inf, dtype=h.dtype).triu(1)
        outputs = []
        for _ in range(self.config.total_ut_steps):
            for layer in self.model.layers:
                mixed, _ = layer.self_attn(layer.input_layernorm(h), rotation, mask)
                h = h + layer.input_layernorm_2(mixed)
                fed = layer.mlp(layer.post_attention_layernorm(h))
                h = h + layer.post_attention_layernorm_2(fed)
            h = self.model.norm(h)
            outputs.append(h)
        return torch.stack(outputs)

    def choose_exits(self, outputs, threshold_scale=1):
        """[batch, token]: the pass that the head reads."""
        step = getattr(self.config, "early_exit_step", None)
        threshold = getattr(self.config, "early_exit_threshold", 1)
        if step is not None or threshold >= 1:
            return torch.full(outputs.shape[1:3], len(outputs) - 1 if step is None else step)
        staying = 1 - self.model.early_exit_gate(outputs[:-1])[..., 0].sigmoid()
        return (1 - staying.cumprod(0) < threshold * threshold_scale).sum(0)

    def forward(self, token_ids, use_cache=False):
        outputs = self.run_passes(token_ids)
        chosen = outputs.take_along_dim(self.choose_exits(outputs)[None, ..., None], 0)[0]
        return CausalLMOutput(logits=self.lm_head(chosen))


transformers.AutoConfig.register("ouro", OuroConfig)
transformers.AutoModelForCausalLM.register(OuroConfig, OuroForCausalLM)
