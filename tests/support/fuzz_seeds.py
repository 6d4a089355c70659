"""Small valid inputs for the fuzzers to start from. Each target's source gives its layout."""

import io
import json
import tempfile
import zipfile
from base64 import b64encode
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from support import made_gguf, made_pieces, made_tiktoken, made_tokenizers, rules

TEXT = "It's 1234 fishes,  e\u0301 🦀 漢字\r\n<|end|> <think>ab"
CALL = {"name": "f", "arguments": {"a": [1, 2.5, None]}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "ab"}]},
    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "content": TEXT},
]


def fields(*values):
    texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
    return "\0".join(texts).encode()


def packed():
    def ones(*shape, dtype=torch.int32):
        return torch.ones(shape).to(dtype)

    def compressed(**weights):
        return dict(quant_method="compressed-tensors", config_groups={"a": {"weights": weights}})

    half, byte, fp8 = torch.float16, torch.uint8, torch.float8_e4m3fn
    for config, tensors in [
        (
            dict(quant_method="awq"),
            dict(qweight=ones(32, 1), qzeros=ones(1, 1), scales=ones(1, 8, dtype=half)),
        ),
        (
            dict(quant_method="gptq", bits=4, dynamic={"+:m": {"bits": 8}}),
            dict(
                qweight=ones(1, 8), qzeros=ones(2, 1), scales=ones(2, 8, dtype=half), g_idx=ones(8)
            ),
        ),
        (
            compressed(num_bits=4, symmetric=False),
            dict(weight_packed=ones(2, 4), weight_shape=torch.tensor([2, 32]))
            | dict(weight_scale=ones(2, 1, dtype=half), weight_zero_point=ones(1, 1)),
        ),
        (
            compressed(),
            dict(weight=ones(2, 32, dtype=torch.int8), weight_scale=ones(2, dtype=half)),
        ),
        (
            compressed(type="float", strategy="block", block_structure=[2, 2]),
            dict(weight=ones(3, 3, dtype=fp8), weight_scale=ones(2, 2, dtype=half)),
        ),
        (
            compressed(num_bits=4, type="float", strategy="group"),
            dict(weight_packed=ones(1, 16, dtype=byte), weight_scale=ones(1, 1, dtype=byte)),
        ),
        (
            dict(quant_method="modelopt", quantized_layers={"m": {"quant_algo": "NVFP4"}}),
            dict(weight=ones(1, 8, dtype=byte), weight_scale=ones(1, 1, dtype=fp8))
            | dict(weight_scale_2=ones(dtype=half)),
        ),
    ]:
        file = save({f"m.{name}": tensor for name, tensor in tensors.items()})
        end = 8 + int.from_bytes(file[:8], "little")
        yield fields({"quantization_config": config}, file[8:end].decode(), "") + file[end:]


def safetensors():
    fp8 = {"w": torch.ones(3, 3).to(torch.float8_e4m3fn), "w_scale_inv": torch.ones(2, 2)}
    mixed = {"a": torch.ones(2, 3).bfloat16(), "b": torch.ones(0), "c": torch.tensor(1)}
    mxfp4 = {
        "m.experts.down_proj_blocks": torch.ones(2, 2, 1, 16, dtype=torch.uint8),
        "m.experts.down_proj_scales": torch.ones(2, 2, 1, dtype=torch.uint8),
        "model.language_model.m.experts.gate_up_proj": torch.ones(2, 2, 3).bfloat16(),
    }
    for tensors in (fp8, mixed, mxfp4):
        file = save(tensors, {"format": "pt"})
        end = 8 + int.from_bytes(file[:8], "little")
        yield from (file, file[8:end] + b"\0" + file[end:])


def header(shapes):
    """Of bf16 tensors, which must fit in 1,024 bytes."""
    entries, start = {}, 0
    for name, (n_rows, n_columns) in shapes.items():
        end = start + 2 * n_rows * n_columns
        entries[name] = dict(dtype="BF16", shape=[n_rows, n_columns], data_offsets=[start, end])
        start = end
    return entries


def adapter():
    config = dict(
        peft_type="LORA",
        r=2,
        rank_pattern={"q.*": 1},
        alpha_pattern={"^embed": 0.5},
        target_parameters=["gate_up_proj"],
    )
    experts = {
        f"m.experts.{i}.{x}_proj.weight": (3, 4) for i in "01" for x in ("gate", "up", "down")
    }
    model = header({"embed.weight": (5, 4), "q.weight": (3, 40), **experts})
    changes = {
        "embed.base_layer.weight": (6, 4),
        "embed.lora_embedding_A": (2, 6),
        "embed.lora_embedding_B": (4, 2),
        "q.lora_A.weight": (1, 40),
        "q.lora_B.weight": (3, 1),
        "m.experts.lora_A.weight": (4, 4),
        "m.experts.lora_B.weight": (6, 4),
    }
    yield fields(config, model, header(changes))


def describe_ggufs():
    sizes = {"block_count": 1, "context_length": 8, "embedding_length": 4}
    sizes["attention.layer_norm_rms_epsilon"] = 0.1
    heads = {"attention.head_count": 2, "attention.key_length": 2, "rope.dimension_count": 2}
    ssm = {"ssm.conv_kernel": 2, "ssm.state_size": 1, "ssm.group_count": 2}
    ssm |= {"ssm.time_step_rank": 4, "ssm.inner_size": 4}
    gemma = {"attention.key_length_swa": 2, "embedding_length_per_layer_input": 0}
    gemma |= {"attention.sliding_window_pattern": [True], "attention.head_count_kv": [1]}
    yarn = {"expert_count": 2, "rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}
    halves = {
        f"ffn_{half}_exps.{end}": shape
        for half in ("gate", "up")
        for end, shape in (("weight", (2, 2, 4)), ("bias", (2, 2)))
    }
    linear = {"attn_qkv_gate.weight": (12, 4), "ssm_out.weight": (4, 4), "ssm_a": (4,)}
    linear |= {"ssm_beta_alpha.weight": (8, 4), "ssm_conv1d.weight": (8, 2)}
    for name, keys, shapes in [
        ("llama", heads, {"attn_qkv.weight": (8, 4), "attn_output.weight": (4, 4)}),
        ("gemma4", heads | gemma, {"ffn_gate_up_exps.weight": (2, 4, 4)}),
        ("gpt-oss", heads | yarn, halves),
        ("qwen35", heads | ssm, linear | {"attn_norm.weight": (4,)}),
        ("mamba2", ssm, {"ssm_a": (4, 1), "ssm_norm.weight": (2, 2)}),
    ]:
        metadata = {f"{name}.{key}": value for key, value in (sizes | keys).items()}
        tensors = {f"blk.0.{key}": -np.ones(shape, np.float32) for key, shape in shapes.items()}
        tensors["token_embd.weight"] = ("Q8_0", np.ones((1, 34), np.uint8))
        if name == "llama":
            tensors["rope_freqs.weight"] = np.ones(1, np.float32)
        yield {"general.architecture": name} | metadata, tensors
    vocabulary = {"model": {"vocab": {"f": 0, "i": 1, "fi": 2}, "merges": [["f", "i"]]}}
    vocabulary["added_tokens"] = [{"id": 3, "content": "<|end|>", "special": True}]
    template = {"tokenizer.chat_template": "{{ bos_token }}"}
    yield made_gguf.describe_tokenizer(vocabulary, "llama3", bos_token_id=3) | template, {}
    yield made_gguf.describe_tokenizer(made_pieces.describe("llama2", 8), bos_token_id=1), {}


def gguf():
    with tempfile.TemporaryDirectory() as folder:
        for contents in describe_ggufs():
            yield made_gguf.write(Path(folder, "a.gguf"), *contents).read_bytes()


def pytorch():
    state = torch.nn.Linear(4, 3).state_dict()
    state["row"] = torch.nn.Parameter(state["weight"][1])
    for protocol in (2, 4):
        file = io.BytesIO()
        torch.save(state, file, pickle_protocol=protocol)
        yield from (file.getvalue(), zipfile.ZipFile(file).read("archive/data.pkl"))


def tokenizer():
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    config = {"bos_token": {"content": "<|bos|>"}, "chat_template": named}
    for family in made_tokenizers.FAMILIES:
        file = json.loads(made_tokenizers.train(family))
        merges = file["model"]["merges"] = file["model"]["merges"][:8]
        kept = {*"It's1234fhe", *(part for pair in merges for part in (*pair, "".join(pair)))}
        file["model"]["vocab"] = {k: v for k, v in file["model"]["vocab"].items() if k in kept}
        yield fields(file, config, {"<new>": 900}, {"pad_token": "<|end|>"}, TEXT)
    for layout in made_pieces.LAYOUTS:
        config["tokenizer_class"] = "LlamaTokenizer" if layout == "mistral" else None
        yield fields(made_pieces.describe(layout, 8), config, {}, {}, TEXT)


def tiktoken():
    tokens = [*made_tiktoken.BYTES, b"fi", b"sh", b"fish", b"12"]
    lines = "".join(f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    named = {len(tokens): {"content": "<|end|>", "special": True}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": named}
    yield fields(lines, config, TEXT)


def template():
    from text.test_templates import EXPRESSIONS, STATEMENTS, TALK, VARIABLES

    tools = (Path(__file__).parent.parent / "text/tools.jinja").read_text()
    yield fields(tools, {"tools": TOOLS}, TALK)
    for source in [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + STATEMENTS:
        yield fields(source, VARIABLES)


def requests():
    for padding in range(8):
        yield b'Title\r\nid;Prompt;n;stop\n1;"a\n""b""";2;5" c\r;;\n' + b"\n" * padding
    answer = f"<think>\né\n</think>\n\nHi <tool_call>\n{json.dumps(CALL)}\n</tool_call> <tool"
    chat = {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "auto", "logprobs": True}
    flat = {"type": "function", "name": "f", "parameters": {}, "strict": True}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [flat]}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "b"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "d"},
    ]
    objects = [
        {"id": [1], "prompt": answer, "stop": ["a"], "seed": 1, "logit_bias": {"1": -5}},
        {"prompt": answer, "bad_words": [" a"], "allowed_token_ids": [1], "prompt_logprobs": 1},
        {"prompt_token_ids": [1, 2.0], "completion": "ab", "logprobs_mode": "raw", "n": 2},
        {"messages": MESSAGES, "chat_template_kwargs": {"a": 1}, "stop_token_ids": [3]},
        chat | {"stream": True, "stream_options": {"include_usage": True}, "top_logprobs": 2},
        {"model": "m", "prompt": [[1], "a"], "echo": True, "max_tokens": 0, "best_of": 1},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"messages": MESSAGES, "structured_outputs": {"json": '{"type": "null"}', "regex": None}},
        {"prompt": "a", "response_format": {"type": "structural_tag", "structures": [{}]}},
        {"tokens": [1]},
        chat | {"tool_choice": {"function": {"name": "f"}}, "parallel_tool_calls": False},
        {"input": "a", "instructions": "b", "reasoning": {"effort": "low"}, "include": []},
        {"input": items, "tools": [flat], "tool_choice": allowed, "max_output_tokens": 9},
        {"input": "a", "text": {"format": {"type": "json_schema", "schema": {}}}, "store": False},
        {"token_ids": [1], "sampling_params": {"logprobs": 1, "n": 2}, "request_id": "r"},
    ]
    lines = [json.dumps(each, ensure_ascii=False) for each in objects]
    yield from (line.encode() for line in lines)
    yield ("\ufeff" + "\r\n\r\n".join(lines[:3])).encode()
    yield (TEXT + "\n" + lines[0]).encode("utf-16")
    yield lines[1].encode("utf-16-be")
    yield json.dumps(objects[:2], indent=1).encode()


def rule():
    for schema in rules.SCHEMAS.values():
        yield fields({"type": "json_schema", "json_schema": schema}, TEXT)
    for pattern in rules.PATTERNS:
        yield fields({"type": "regex", "pattern": pattern}, TEXT)
    for described, text in rules.COMPOSED.values():
        yield fields(described, text)


def answers():
    """Each text in every syntax, since the first byte's meaning follows the table's order."""
    properties = {"a": {"anyOf": [{"$ref": "#/b"}, {"enum": [None]}]}, "s": {"type": "string"}}
    tools = {"f": {"properties": properties, "b": {"type": ["array", "integer"]}}}
    whole, arguments = json.dumps(CALL), json.dumps({"s": TEXT, "a": "[1]"})
    texts = [
        f"<think>\né\n</think>\n\nHi <tool_call>\n{whole}\n</tool_call> <tool",
        "<tool_call>\n<function=f>\n<parameter=a>\n[True]\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>f<arg_key>s</arg_key><arg_value>1</arg_value></tool_call>",
        '<|tool_call>call:f{a:[{k:1e3}],s:<|"|>é<|"|>}<tool_call|>',
        f"[TOOL_CALLS][{whole}, {whole}]<TOOLCALL>[{whole}]</TOOLCALL>",
        f"[TOOL_CALLS]f[ARGS]{arguments}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{arguments}",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
        "<|tool_call_start|>[f(s='a', a=('\\x41\\U0001f980', None)), f()]<|tool_call_end|>",
        f'{{"arguments": {json.dumps(arguments)}, "name": "f"}}; {whole}',
    ]
    for choice in range(16):
        yield from (bytes([choice]) + fields(tools, text) for text in texts)
    thought = "<|channel|>analysis<|message|>a <|end|><|start|>assistant"
    yield b"\xc0" + fields(tools, f"{thought} to=functions.f<|channel|>c<|message|>{arguments}")


def json_texts():
    yield json.dumps({"id": [19.99, -0.0, 1e-7, 1e22, TEXT], "b": CALL, "a\0": True}).encode()
    yield json.dumps(MESSAGES, ensure_ascii=False, indent=1).encode()
    yield rb'{"x": "\ud800 \/\b", "id": 18446744073709551616, "y": [1e400, 1E+2]}'
    yield b"[NaN, -Infinity, 1234567890123456789, false, {}]"


def head():
    yield b"POST / HTTP/1.1\r\nAuthorization: Bearer k \r\nContent-Length: 12\r\n\r\n"
    yield b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\n\r\n"
    yield b"GET / HTTP/1.0\nContent-Length:999999999999999999999\n\n"
    yield b"GET / HTTP/1.0\nContent-Length: -1\n\n"
    yield b"GET /\n"


SEEDS = {"json": json_texts, "head": head} | {
    make.__name__: make
    for make in (
        adapter,
        answers,
        gguf,
        packed,
        pytorch,
        requests,
        rule,
        safetensors,
        template,
        tiktoken,
        tokenizer,
    )
}
