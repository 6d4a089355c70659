"""A call keeps what it has finished, and its limits hold at once."""

import os
import signal

import pytest

from isobatch import SamplingParams
from support.llms import open_llm


def test_a_late_failure_carries_the_other_results(text_model):
    llm = open_llm(text_model, cache_tokens=128, max_batch=2)
    params = [SamplingParams(seed=1, max_tokens=4, ignore_eos=True)] * 200
    prompts = [[token] for token in range(200)]
    expected = llm.generate(prompts, params)
    params[3] = SamplingParams(max_tokens=500, ignore_eos=True)
    with pytest.raises(MemoryError, match=r"prompt 3: .*raise cache_tokens") as caught:
        llm.generate(prompts, params)
    assert caught.value.results == [*expected[:3], None, *expected[4:]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stream_begun_before_a_fork_raises_in_the_child(llm):
    pieces = llm.stream("a", SamplingParams(n=500, max_tokens=1000, ignore_eos=True))
    next(pieces)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            list(pieces)
        except RuntimeError as error:
            os._exit(7 if "fork" in str(error) else 1)
        os._exit(0)
    pieces.close()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("word", ["word ", " "])
def test_a_huge_prompt_is_refused_from_its_length(llm, word):
    with pytest.raises(ValueError, match=r"at least \d+ tokens, and the model's context is 1024"):
        llm.generate(word * (2**24 // len(word)))
    with pytest.raises(ValueError, match=r"at least \d+ tokens"):
        llm.chat([{"role": "user", "content": word * 2**18}])
    assert len(llm.tokenize(word * 2**16)) > 1024
