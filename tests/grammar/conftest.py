import pytest

from support import made_tokenizers
from support.rules import Follower

# Tokens that are long, or that span the parts of a rule.
LONG_TOKENS = ["a" * 17, "ab " * 7, "é" * 25, 'a"', '",', '":"', "\\n", "}]", "12", "0.", '"}']


@pytest.fixture(scope="session")
def follower(build_folder, tmp_path_factory):
    folder = made_tokenizers.save(tmp_path_factory.mktemp("rules"), "llama3", vocab_size=700)
    tokenizer = made_tokenizers.load(folder)
    tokenizer.add_tokens([made_tokenizers.plain(text) for text in LONG_TOKENS])
    tokenizer.save(str(folder / "tokenizer.json"))
    with Follower.start(build_folder, folder) as program:
        yield Follower(program, tokenizer)
    assert program.returncode == 0
