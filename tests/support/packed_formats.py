"""One of each kind of quantised safetensors, and sizes that all of them fit."""

import torch

from support import tiny_models
from support.made_packed import Awq, Compressed, Fp8, Gptq, Mixed, ModelOpt

SIZES = tiny_models.ROUND | dict(
    vocab_size=100, hidden_size=256, intermediate_size=384, num_attention_heads=4
)


def integers(bits, strategy, **more):
    return dict(num_bits=bits, type="int", strategy=strategy, **more)


FP8_BLOCKS = dict(type="float", strategy="block", block_structure=[96, 80])
# name: (the format, whether the CPU holds it in blocks)
FORMATS = {
    "awq": (Awq(), True),
    "awq-64": (Awq(64), True),
    "awq-16": (Awq(16), False),
    "gptq": (Gptq(), True),
    "gptq-8": (Gptq(8, 64), True),
    "gptq-asymmetric": (Gptq(4, 256, sym=False), True),
    "gptq-v2": (Gptq(8, 32, sym=False, layout="gptq_v2"), False),
    "gptq-desc-act": (Gptq(desc_act=True), False),
    "gptq-dynamic": (Mixed(Gptq(), gate_proj=Gptq(8), k_proj=Gptq(8)), True),
    "w4a16": (Compressed("pack-quantized", "W4A16"), True),
    "w4a16-asymmetric": (Compressed("pack-quantized", "W4A16_ASYM", torch.float16), True),
    "w4a16-f32": (Compressed("pack-quantized", integers(4, "channel"), torch.float32), False),
    "w8a16": (Compressed("pack-quantized", integers(8, "channel")), True),
    "w8a8": (Compressed("int-quantized", "W8A8"), True),
    "w8-asymmetric": (Compressed("int-quantized", integers(8, "tensor", symmetric=False)), False),
    "fp8-tensor": (Compressed("float-quantized", "FP8"), False),
    "fp8-channel": (Compressed("float-quantized", "FP8_DYNAMIC"), False),
    "fp8-block": (Compressed("float-quantized", FP8_BLOCKS), False),
    "fp8": (Fp8("fp8", "FP8"), False),
    "fbgemm": (Fp8("fbgemm_fp8", "FP8_DYNAMIC"), False),
    "mxfp4": (Compressed("mxfp4-pack-quantized", "MXFP4A16"), True),
    "nvfp4": (Compressed("nvfp4-pack-quantized", "NVFP4A16", torch.float32), True),
    "modelopt": (ModelOpt(), True),
}
