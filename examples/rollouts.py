"""On-policy reinforcement learning: sample rollouts, and train on the very same numbers.

    python examples/rollouts.py [MODEL]

The log-probabilities that the gradient flows through differ from the sampler's by exactly 0, before
and after each update. The reward is only a toy: it likes short answers.
"""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from isobatch import SamplingParams
from isobatch.training import Policy

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
conversations = [[{"role": "user", "content": text}] for text in ("What is 2+2?", "Name a colour.")]
temperature = 0.8

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
policy = Policy(model, dtype="bf16")

for step in range(2):
    params = SamplingParams(n=2, temperature=temperature, max_tokens=12, seed=step)
    results = policy.chat(conversations, params)
    rollouts = [(result.prompt_token_ids, one) for result in results for one in result.outputs]

    # Sampling ran a token at a time. Training runs whole texts, here padded on the right.
    texts = [torch.tensor(prompt + one.token_ids) for prompt, one in rollouts]
    ids = pad_sequence(texts, batch_first=True, padding_value=-1)
    logprobs = policy.logprobs(ids.clamp(min=0), ids >= 0, temperature=temperature)

    rewards = torch.tensor([-float(len(one.text)) for _, one in rollouts])
    loss, difference = torch.zeros((), device=device), 0.0
    for row, (prompt, one), advantage in zip(
        logprobs, rollouts, rewards - rewards.mean(), strict=True
    ):
        trained = row[len(prompt) : len(prompt) + len(one.token_ids)]
        gap = trained - torch.tensor(one.logprobs, device=device)
        difference = max(difference, gap.abs().max().item())
        loss -= advantage * gap.exp().mean()  # the importance ratio, which is exactly 1
    weights = results[0].fingerprint[:8]
    print(f"step {step}, weights {weights}: the largest difference is {difference}")

    loss.backward()
    optimizer.step()  # the policy's next call sees the new weights
    optimizer.zero_grad()
