"""These tests start their servers as the benchmark does."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "bench"))


@pytest.fixture
def serve(isobatch, chat_model):
    from served import Server

    def start(*flags, **options):
        long_context = ("--config", "max_position_embeddings=1000000", "--cache-tokens", 100_000)
        return Server(
            isobatch.path, "--model", chat_model, "--threads", 1, *long_context, *flags, **options
        )

    return start
