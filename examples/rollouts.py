"""On-policy reinforcement learning: sample rollouts, score them, train, and hand the weights back.

    python examples/rollouts.py [MODEL]

The sampler's log-probabilities and the scorer's differ by exactly 0, before and after each update.
The trainer is transformers, and the reward is only a toy: it likes short answers.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from isobatch import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
questions = ["What is 2+2?", "Name a colour."]

llm = LLM(model, cache_tokens=4096)
trainer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(llm.device)
optimizer = torch.optim.SGD(trainer.parameters(), lr=1e-3)

for step in range(2):
    conversations = [[{"role": "user", "content": question}] for question in questions]
    results = llm.chat(conversations, SamplingParams(n=2, temperature=1, max_tokens=12, seed=step))
    prompts = [result.prompt_token_ids for result in results for _ in result.outputs]
    rollouts = [rollout for result in results for rollout in result.outputs]

    # Sampling ran a token at a time, and scoring runs whole texts.
    scores = llm.score(prompts, [rollout.token_ids for rollout in rollouts])
    difference = max(
        abs(sampled - scored)
        for rollout, score in zip(rollouts, scores, strict=True)
        for sampled, scored in zip(rollout.logprobs, score.completion_logprobs, strict=True)
    )
    print(f"step {step}, weights {llm.fingerprint[:8]}: the largest difference is {difference}")

    llm.sleep()  # the trainer may now use the GPU's memory
    rewards = torch.tensor([-float(len(rollout.text)) for rollout in rollouts])
    for score, advantage in zip(scores, (rewards - rewards.mean()).tolist(), strict=True):
        ids = torch.tensor([score.token_ids], device=llm.device)
        labels = ids.clone()
        labels[:, : score.prompt_tokens] = -100
        (advantage * trainer(ids, labels=labels).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()

    llm.wake_up()
    llm.update_weights(trainer.named_parameters())
