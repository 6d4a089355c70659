import pytest
from served import Server


@pytest.fixture
def serve(isobatch, chat_model):
    def start(*flags, **options):
        long_context = ("--config", "max_position_embeddings=1000000", "--cache-tokens", 100_000)
        return Server(
            isobatch.path, "--model", chat_model, "--threads", 1, *long_context, *flags, **options
        )

    return start
