"""Policies on the device under test, and transformers' own gradients to compare theirs with."""

import warnings

import torch

from isobatch import SamplingParams
from isobatch.training import Policy
from support.device import DEVICE


def open_policy(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return Policy(model, **dict(cache_tokens=4096, max_batch=16) | options)


def scatter(texts, seed=0):
    """A batch whose padding is before, after and between the tokens."""
    generator = torch.Generator().manual_seed(seed)
    width = max(map(len, texts)) + 5
    ids = torch.randint(100, (len(texts), width), generator=generator)
    mask = torch.zeros_like(ids)
    for row, text in enumerate(texts):
        places = torch.randperm(width, generator=generator)[: len(text)].sort().values
        ids[row, places], mask[row, places] = torch.tensor(text, dtype=torch.int64), 1
    return ids.to(DEVICE), mask.to(DEVICE)


def random_texts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(250, (length,), generator=generator).tolist() for length in lengths]


def sample_and_compare(policy, temperature, seed):
    """Gives the log-probabilities of some rollouts, which must have the bits that sampling gave."""
    prompts = random_texts([1, 7, 40], seed)
    keys = dict(n=2, temperature=temperature, seed=seed, ignore_eos=True)
    results = policy.generate(prompts, [SamplingParams(max_tokens=n, **keys) for n in (9, 30, 3)])
    rollouts = [(result.prompt_token_ids, one) for result in results for one in result.outputs]
    ids, mask = scatter([prompt + one.token_ids for prompt, one in rollouts], seed)
    logprobs = policy.logprobs(ids, mask, temperature=temperature)
    assert (logprobs.dtype, logprobs.shape) == (torch.float32, ids.shape)
    assert not logprobs[mask == 0].any()
    for row, real, (prompt, one) in zip(logprobs, mask.bool(), rollouts, strict=True):
        assert row[real].tolist()[len(prompt) :] == one.logprobs
        assert row[real][0] == 0
    return logprobs


def reference_values(model, ids, mask, temperature):
    """Log-probabilities and entropies as transformers gives them, a text at a time."""
    values = torch.zeros(2, *ids.shape, device=ids.device)
    for row, real in enumerate(mask.bool()):
        if real.sum() > 1:
            text = ids[row, real]
            logits = model(input_ids=text[None], use_cache=False).logits[0, :-1].float()
            everyone = (logits / temperature).log_softmax(-1)
            chosen = everyone.gather(1, text[1:, None])[:, 0]
            entropies = -(everyone.exp() * everyone).sum(-1)
            values[:, row, real.nonzero()[1:, 0]] = torch.stack([chosen, entropies])
    return values


def gradients(model, values, seed=0):
    """Of a loss that weighs each value at random, and leaves a third of them out."""
    values = torch.stack(list(values))
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    (values * (weights * (weights.abs() > 0.4)).to(values.device)).sum().backward()
    return {n: p.grad.float() for n, p in model.named_parameters() if p.grad is not None}


def worst_error(found, expected):
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())  # a key's bias has none
    return max((found[n] - one).norm() / max(one.norm(), floor) for n, one in expected.items())
