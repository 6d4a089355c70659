"""How far log-probabilities are from those of transformers in float32."""

import math
import random

import torch

from support.choices import errors_under_the_same_choices
from support.tiny_models import load_reference, reference_logprobs

N_TOP = 16


def random_texts(vocab_size, lengths=(2, 33, 300)):
    rng = random.Random(0)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


def score(isobatch, folder, texts, *flags):
    requests = [{"prompt_token_ids": text, "top_logprobs": N_TOP} for text in texts]
    return isobatch.answer("score", folder, requests, *flags)


class Comparison:
    """At each position of the results: the next token, and the likeliest ones."""

    def __init__(self, results):
        self.texts = [result["token_ids"] for result in results]
        self.tokens, values = [], []
        for result in results:
            columns = (result[key][1:] for key in ("token_ids", "logprobs", "top_logprobs"))
            rows = [[(token, value), *top] for token, value, top in zip(*columns, strict=True)]
            self.tokens.append(torch.tensor([[token for token, _ in row] for row in rows]))
            values += [value for row in rows for _, value in row]
        self.ours = torch.tensor(values, dtype=torch.float64)

    def reference(self, folder, dtype=torch.float32):
        model = load_reference(folder, dtype)
        return torch.cat(
            [
                reference_logprobs(model, text)[:-1].gather(1, tokens).flatten()
                for text, tokens in zip(self.texts, self.tokens, strict=True)
            ]
        )


def worst_error(results, folder):
    comparison = Comparison(results)
    return (comparison.ours - comparison.reference(folder)).abs().max().item()


def assert_f32_matches(isobatch, folder, texts):
    error = worst_error(score(isobatch, folder, texts, "--dtype", "f32"), folder)
    print(f"largest error in f32: {error:.2g}")
    assert error < 1e-3


def assert_bf16_no_worse_than_transformers(isobatch, folder, texts, device):
    comparison = Comparison(score(isobatch, folder, texts, "--dtype", "bf16", "--device", device))
    exact = comparison.reference(folder)
    ours, theirs = (
        math.sqrt((values - exact).square().mean())
        for values in (comparison.ours, comparison.reference(folder, torch.bfloat16))
    )
    print(f"root-mean-square error in bf16: {ours:.3g}, and {theirs:.3g} for transformers")
    assert 0 < ours <= theirs


def assert_bf16_no_worse_under_the_same_choices(isobatch, folder, texts, device):
    """For models that choose an expert or a pass. In either engine rounding tips a few close
    choices, and those tokens' errors would swamp a mean of squares."""
    comparison = Comparison(score(isobatch, folder, texts, "--dtype", "bf16", "--device", device))
    exact = comparison.reference(folder)
    ours, theirs = (
        (values - exact).abs().quantile(torch.tensor([0.5, 0.9], dtype=exact.dtype))
        for values in (comparison.ours, comparison.reference(folder, torch.bfloat16))
    )
    print(f"median and 90th percentile of the error: {ours}, and {theirs} for transformers")
    assert ((ours > 0) & (ours <= theirs)).all()

    ours, theirs = (errors.max() for errors in errors_under_the_same_choices(comparison, folder))
    print(f"largest error under the same choices: {ours:.3g}, and {theirs:.3g} for transformers")
    assert ours <= theirs


def assert_greedy_tokens_match(isobatch, folder, prompt, n_tokens=64):
    request = {"prompt_token_ids": prompt, "max_tokens": n_tokens, "ignore_eos": True}
    (result,) = isobatch.answer("generate", folder, [request], "--temperature", 0, "--dtype", "f32")
    # Each token is the reference's first choice after those before it, so greedy runs are equal.
    logprobs = reference_logprobs(load_reference(folder), prompt + result["token_ids"])
    assert len(result["token_ids"]) == n_tokens
    assert logprobs[len(prompt) - 1 : -1].argmax(-1).tolist() == result["token_ids"]
