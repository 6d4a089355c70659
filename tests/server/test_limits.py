"""The server's limits, and clients that leave, stall or misbehave."""

import http.client
import json
import shutil
import socket
import struct
import subprocess

import pytest
from served import Server, events, wait_until

SHORT = {"prompt": "a", "max_tokens": 3, "seed": 1}
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}


def test_the_key_guards_all_but_health(serve):
    with serve(env={"ISOBATCH_API_KEY": "sesame"}) as server:
        for wrong in (
            {},
            *({"Authorization": key} for key in ("sesame", "Bearer sesam", "Bearer sesame2")),
        ):
            for path, body in (("/v1/completions", SHORT), ("/metrics", None), ("/nowhere", None)):
                status, answer = server.ask(path, body, **wrong)
                assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        assert server.ask("/health")[0] == 200
        assert server.ask("/v1/completions", SHORT, Authorization="bearer sesame")[0] == 200
        assert "sesam" not in server.log()


def test_a_busy_port_is_named(isobatch, serve):
    with serve() as server:
        done = isobatch.run("serve", "--model", "./absent", "--port", server.port, status=1)
        assert f"port {server.port}: Address already in use" in done.stderr
    isobatch.run("serve", "--model", "./absent", "--port", 65536, status=2)


def test_a_large_body_gets_413(serve):
    with serve("--max-body-bytes", 1000) as server:
        body = json.dumps(SHORT).encode()
        assert server.ask("/v1/completions", body.ljust(1000))[0] == 200
        for size in (1001, 5_000_000):
            assert server.ask("/v1/completions", body.ljust(size))[0] == 413


def test_a_full_queue_gets_429(serve):
    with serve("--max-batch", 1, "--max-queue", 1) as server:
        assert server.ask("/v1/completions", SHORT | {"n": 3})[0] == 413
        holders = [server.send("/v1/completions", ENDLESS) for _ in range(2)]
        wait_until(lambda: server.figure("sequences_waiting") == 1)
        status, answer = server.ask("/v1/completions", SHORT)
        assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
        for holder in holders:
            holder.close()
        wait_until(lambda: server.ask("/v1/completions", SHORT)[0] == 200)


def test_a_connection_past_the_cap_gets_429(serve):
    with serve("--max-connections", 2) as server:
        busy = [server.send("/v1/completions", ENDLESS | {"stream": True}) for _ in range(2)]
        streams = [connection.getresponse() for connection in busy]
        assert server.ask("/v1/completions", SHORT)[0] == server.ask("/v1/models")[0] == 429
        assert server.ask("/health")[0] == 200
        assert server.ask("/v1/completions", SHORT, source="127.0.0.2")[0] == 200
        for one in streams + busy:
            one.close()
        wait_until(lambda: server.ask("/v1/completions", SHORT)[0] == 200)


@pytest.mark.heavy  # sanitizers need more addresses
def test_the_default_cache_fits_under_a_limit_on_addresses(isobatch, chat_model):
    limited = ["sh", "-c", 'ulimit -v 1048576 && exec "$@"', "sh", isobatch.path]
    flags = ["--device", "cpu", "--threads", "1", "--config", "max_position_embeddings=1000000"]
    subprocess.run(
        [*limited, "generate", "--model", chat_model, "--prompt", "a", *flags], check=True
    )


def test_the_idle_limit_ends_slow_requests_but_not_long_answers(serve):
    with serve("--idle-timeout", 1) as server:
        working = server.send("/v1/completions", ENDLESS)
        silent, dribbling = server.connect().sock, server.connect().sock

        def dribble():
            try:
                dribbling.send(b"G")
            except OSError:
                return True
            return False

        wait_until(dribble, 30)
        assert silent.recv(1) == b""
        assert server.figure("sequences_running") == 1
        working.close()


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_sequences(serve, stream):
    with serve("--max-batch", 1) as server:
        clients = [server.send("/v1/completions", ENDLESS | {"stream": stream}) for _ in range(3)]
        wait_until(lambda: server.figure("sequences_waiting") == 2)
        clients[1].sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        for client in reversed(clients):
            client.close()
        wait_until(
            lambda: server.figure("sequences_running") + server.figure("sequences_waiting") == 0
        )
        assert server.figure("abandoned_total") == 3


@pytest.mark.heavy  # it must fill the socket's buffers
def test_a_client_that_does_not_read_stalls_nobody_and_is_dropped(serve):
    with serve("--idle-timeout", 1) as server:
        expected = server.ask("/v1/completions", SHORT)[1]["choices"]
        stalled = server.send(
            "/v1/completions", ENDLESS | {"stream": True, "logprobs": 128, "n": 8}
        )
        while server.figure("abandoned_total") == 0:
            assert server.ask("/v1/completions", SHORT)[1]["choices"] == expected
        stalled.close()


def test_a_stream_that_is_made_faster_than_it_is_written_flows_and_stalls_nobody(serve):
    with serve() as server:
        flood = server.send("/v1/completions", ENDLESS | {"stream": True, "logprobs": 128, "n": 64})
        stream = flood.getresponse()
        for _ in range(3):
            assert len(stream.read(1 << 20)) == 1 << 20
            assert server.figure("sequences_running") == 64
        flood.close()


def test_one_connection_serves_pipelined_requests(serve):
    with serve() as server:
        body = json.dumps(SHORT | {"stream": True})
        request = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        sock = server.connect().sock
        sock.sendall((2 * request + "HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n").encode())
        text = sock.makefile(newline="").read()
        assert (text.count("200 OK"), text.count("data: [DONE]")) == (3, 2)
        assert text.endswith("\r\n\r\n")


def test_a_sequence_that_outgrows_the_cache_fails_in_both_forms(serve):
    with serve("--cache-tokens", 64) as server:
        status, answer = server.ask("/v1/completions", ENDLESS)
        assert (status, "cache" in answer["error"]["message"]) == (400, True)
        status, stream = server.ask("/v1/completions", ENDLESS | {"stream": True})
        assert (status, events(stream)[-1]) == (200, answer)


def test_a_chat_runs_to_the_end_of_the_context_unless_the_model_says(
    isobatch, chat_model, tmp_path
):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    request = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    flags = ("--model", folder, "--config", "max_position_embeddings=300")
    with Server(isobatch.path, *flags) as server:
        assert server.ask("/v1/chat/completions", request)[1]["usage"]["total_tokens"] == 300
    (folder / "generation_config.json").write_text('{"max_new_tokens": 7}')
    with Server(isobatch.path, *flags) as server:
        assert server.ask("/v1/chat/completions", request)[1]["usage"]["completion_tokens"] == 7


def test_sigterm_drains(serve):
    with serve("--max-batch", 1) as server:
        idle = server.connect()
        blocker = server.send("/v1/completions", ENDLESS)
        wait_until(lambda: server.figure("sequences_running") == 1)
        slow = SHORT | {"stream": True, "n": 256, "max_tokens": 20, "ignore_eos": True}
        queued = server.send("/v1/completions", slow)
        wait_until(lambda: server.figure("sequences_waiting") > 0)
        server.process.terminate()
        assert idle.sock.recv(1) == b""
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            server.ask("/health")
        blocker.close()
        assert events(queued.getresponse().read().decode())[-1]["choices"][0]["finish_reason"]
        assert server.process.wait(60) == 0
