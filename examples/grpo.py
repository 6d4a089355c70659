"""GRPO through TRL, which differs from TRL's own by one import.

    python examples/grpo.py [MODEL]

The reward is only a toy: it likes digits.
"""

import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig

from isobatch.trl import GRPOTrainer


def share_of_digits(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


questions = [
    "How old is Rome?",
    "How far is the moon?",
    "When did it happen?",
    "How many are there?",
]
has_gpu = torch.cuda.is_available()
with tempfile.TemporaryDirectory() as folder:
    GRPOTrainer(
        sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
        share_of_digits,
        GRPOConfig(
            folder,
            max_steps=10,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=16,
            learning_rate=3e-5,
            logging_steps=1,
            save_strategy="no",
            use_cpu=not has_gpu,
            bf16=has_gpu,
        ),
        Dataset.from_dict({"prompt": [[{"role": "user", "content": one}] for one in questions]}),
    ).train()
