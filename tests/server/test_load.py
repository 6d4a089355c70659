"""One request, many times over, among other clients. ISOBATCH_SOAK=1 runs it at length."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from served import Server, events, wait_until

CLIENTS = 64
REQUEST = {
    "messages": [
        {"role": "user", "content": "Tell me about Richard Feynman, in one short sentence."}
    ],
    "max_tokens": 12,
    "seed": 7,
    "ignore_eos": True,
}
SOAKS = pytest.mark.skipif("ISOBATCH_SOAK" not in os.environ, reason="ISOBATCH_SOAK is not set")


def answer_of(server, stream):
    status, answer = server.ask(
        "/v1/chat/completions", REQUEST | {"logprobs": True, "stream": stream}
    )
    assert status == 200, answer
    choices = [chunk["choices"][0] for chunk in (events(answer) if stream else [answer])]
    text = "".join(
        choice["delta" if stream else "message"].get("content", "") for choice in choices
    )
    return text, tuple(token["logprob"] for one in choices for token in one["logprobs"]["content"])


def disturb(server, draw):
    prompt = [draw.randrange(200) for _ in range(draw.randrange(1, 40))]
    client = server.send(
        "/v1/completions", {"prompt": prompt, "max_tokens": 30, "ignore_eos": True, "stream": True}
    )
    if draw.random() < 0.7:
        client.getresponse().read(draw.choice([1, 1000, None]))
    client.close()


@pytest.mark.parametrize(
    ("name", "n_repeats"),
    [("chat_model", 150), pytest.param("real_model", 1000, marks=[SOAKS, pytest.mark.heavy])],
)
def test_load_changes_no_answer(request, isobatch, name, n_repeats):
    model = request.getfixturevalue(name)
    (alone,) = isobatch.answer("generate", model, [REQUEST])
    with Server(isobatch.path, "--model", model, "--cache-tokens", 640, "--quiet") as server:

        def take_turn(index):
            if index % 4 == 0:
                disturb(server, random.Random(index))
            return answer_of(server, stream=index % 3 == 0)

        with ThreadPoolExecutor(CLIENTS) as clients:
            answers = set(clients.map(take_turn, range(n_repeats)))
        assert answers == {(alone["text"], tuple(alone["logprobs"]))}
        for evidence in ("preemptions_total", "cached_tokens_total", "abandoned_total"):
            assert server.figure(evidence) > 0
        wait_until(lambda: server.figure("sequences_running") == 0)
