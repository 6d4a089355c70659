"""One client cannot read, starve or exhaust another. Other clients come from 127.0.0.2."""

import json
import random
import select
import time
from contextlib import suppress
from pathlib import Path

import pytest
from served import events, wait_until

SHORT = {"prompt": [1, 2], "max_tokens": 2, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 10**6}
SECRET = SHORT | {"prompt": list(range(100))}
OTHER = "127.0.0.2"
PATH = "/v1/completions"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cached_tokens(server, request, **options):
    status, answer = server.ask(PATH, request, **options)
    assert status == 200, answer
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def begin_upload(server, n_bytes, source=None):
    """Sends all but the last byte of a valid body."""
    connection = server.connect(source)
    connection.putrequest("POST", PATH)
    connection.putheader("Content-Length", n_bytes)
    connection.endheaders(json.dumps(SHORT).encode().ljust(n_bytes - 1))
    return connection


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_a_field_that_names_the_user_parts_the_cache(serve, field):
    with serve() as server:
        requests = [SECRET, SECRET | {field: "a"}, SECRET | {field: "b"}]
        assert [cached_tokens(server, one) for one in 2 * requests] == [0, 0, 0, 96, 96, 96]


def test_without_keys_the_address_parts_the_cache(serve):
    with serve() as server:
        sources = [None, OTHER, None, OTHER]
        assert [cached_tokens(server, SECRET, source=one) for one in sources] == [0, 0, 96, 96]


@pytest.mark.parametrize("from_flags", [False, True])
def test_each_key_has_its_own_cache_and_only_the_first_sees_the_figures(serve, from_flags):
    first, second = "a, b", "c"
    flags = ["--api-key", first, "--api-key", second] if from_flags else []
    env = {"ISOBATCH_API_KEY": "a" if from_flags else f"{first}\n{second}\n"}
    with serve(*flags, env=env) as server:
        assert cached_tokens(server, SECRET, **bearer(first)) == 0
        assert cached_tokens(server, SECRET, **bearer(second)) == 0
        assert cached_tokens(server, SECRET, source=OTHER, **bearer(first)) == 96
        statuses = [server.ask("/metrics", **bearer(key))[0] for key in (first, second, "a")]
        assert statuses == [200, 403, 401]


def test_web_pages_and_foreign_hosts_are_refused(serve):
    with serve() as server:
        for origin in ("https://example.com", "null", server.url):
            assert server.ask(PATH, SHORT, Origin=origin)[0] == 403
        for host in ("example.com", "127.0.0.1.example.com:80", "localhost.example.com"):
            status, answer = server.ask("/v1/models", Host=host)
            assert (status, "--allow-host" in answer["error"]["message"]) == (403, True)
        for host in ("localhost:8000", "app.localhost", "[::1]:8000", "192.0.2.1"):
            assert server.ask(PATH, SHORT, Host=host)[0] == 200
    with serve("--api-key", "k") as server:
        behind_a_proxy = {"Host": "example.com", "Origin": "https://example.com"}
        assert server.ask(PATH, SHORT, **behind_a_proxy, **bearer("k"))[0] == 200


@pytest.mark.parametrize("key", [[], ["--api-key", "k"]])
def test_flags_allow_an_origin_and_a_host(serve, key):
    origin = "https://example.com"
    with serve("--allow-origin", origin, "--allow-host", "llm.example.com", *key) as server:
        wishes = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-more",
        }
        connection = server.connect()
        connection.request("OPTIONS", PATH, headers=wishes | {"Origin": origin})
        answer = connection.getresponse()
        assert (answer.status, answer.read()) == (204, b"")
        assert answer.getheader("Access-Control-Allow-Origin") == origin
        assert answer.getheader("Access-Control-Allow-Headers") == "authorization,x-more"
        connection.request("OPTIONS", PATH, headers=wishes | {"Origin": origin + ".net"})
        assert connection.getresponse().getheader("Access-Control-Allow-Origin") is None

        headers = bearer("k") | {"Origin": origin, "Host": "llm.example.com:443"}
        for request, status in ((SHORT, 200), (SHORT | {"stream": True}, 200), ({}, 400)):
            answer = server.send(PATH, request, **headers).getresponse()
            assert answer.status == status
            assert answer.getheader("Access-Control-Allow-Origin") == origin
        assert server.ask(PATH, SHORT, **headers | {"Host": "example.com"})[0] == 403


def test_ids_tell_nothing(serve):
    with serve() as server:
        ids = [server.ask(PATH, SHORT)[1]["id"].removeprefix("cmpl-") for _ in range(5)]
        assert len({one[:8] for one in ids}) == len({one[-8:] for one in ids}) == 5


@pytest.mark.parametrize(
    ("load", "source"),
    [
        ([ENDLESS | {"n": 256}], None),
        ([ENDLESS | {"n": 1024}] * 2, None),
        ([ENDLESS | {"prompt": [5] * 500_000}], None),
        ([ENDLESS] * 100, OTHER),
        ([ENDLESS | {"user": "another"}] * 100, None),
    ],
    ids=["many samples", "more than the queue", "a long prompt", "many requests", "another user's"],
)
def test_a_short_request_does_not_wait_for_others_to_end(serve, load, source):
    with serve("--cache-tokens", 1_000_000, "--max-step-tokens", 64) as server:
        holders = [server.send(PATH, request) for request in load]
        n_sequences = sum(request.get("n", 1) for request in load)
        try:
            wait_until(
                lambda: (
                    server.figure("sequences_running") + server.figure("sequences_waiting")
                    == n_sequences
                ),
                30,
            )
            asker = server.send(PATH, SHORT, source=source)
            asker.sock.settimeout(30)
            assert asker.getresponse().status == 200
            # The load has not moved on.
            assert server.figure("prompt_tokens_total") == 2
            if len(load[0]["prompt"]) > 2:
                assert server.figure("generated_tokens_total") == 2
        finally:
            for holder in holders:
                holder.close()


@pytest.mark.heavy  # sanitizers make the long texts slow
def test_a_short_request_does_not_wait_for_long_texts_to_be_read(serve):
    long = json.dumps({"prompt": "ab " * 350_000}).encode()
    with serve() as server:
        others = [server.send("/tokenize", long).sock for _ in range(16)]
        select.select(others, [], [])  # when one is answered, all have arrived
        status = server.ask(PATH, SHORT)[0]
        answered = select.select(others, [], [], 0)[0]
        for other in others:
            other.close()
        assert status == 200
        assert len(answered) < 10


def test_a_full_queue_refuses_only_the_client_that_filled_it(serve):
    with serve("--max-batch", 2, "--max-queue", 2) as server:
        holders = [server.send(PATH, ENDLESS | {"n": 2}) for _ in range(2)]
        try:
            wait_until(lambda: server.figure("sequences_waiting") == 2)
            assert server.ask(PATH, SHORT)[0] == 429
            assert server.ask(PATH, SHORT, source=OTHER)[0] == 200
        finally:
            for holder in holders:
                holder.close()


def test_choices_that_enter_the_engine_one_by_one_are_all_answered_or_all_refused(serve):
    prompts = [[1], [2, 3], [4, 5, 6], [7]]
    request = SHORT | {"prompt": prompts, "n": 2, "seed": 1, "return_token_ids": True}
    with serve() as roomy, serve("--max-batch", 1) as server:
        assert server.ask(PATH, request)[1]["choices"] == roomy.ask(PATH, request)[1]["choices"]
        n_steps = server.figure("steps_total")
        for bad in ([999], [1] * 100_001):
            assert server.ask(PATH, request | {"prompt": [*prompts, bad], "stream": True})[0] == 400
        assert server.figure("steps_total") == n_steps


@pytest.mark.heavy  # sanitizers keep freed memory
def test_many_prompts_with_long_lists_cost_little(serve):
    request = SHORT | {"prompt": [[1]] * 1024, "stop_token_ids": [300] * 16_384}
    with serve() as server:
        before = peak_bytes(server)
        assert server.ask(PATH, request)[0] == 200
        assert peak_bytes(server) - before < 30e6


@pytest.mark.heavy
def test_the_key_is_checked_before_the_body_is_held(serve):
    with serve("--api-key", "k") as server:
        before = peak_bytes(server)
        uploads = [begin_upload(server, 4_000_000) for _ in range(25)]
        assert peak_bytes(server) - before < 10e6
        for upload in uploads:
            answer = upload.getresponse()
            assert (answer.status, json.load(answer)["error"]["code"]) == (401, "invalid_api_key")


def test_a_pipelined_or_chunked_body_does_not_slip_past_the_key(serve):
    with serve("--api-key", "k") as server:
        for header in ("Content-Length: 4000000", "Transfer-Encoding: chunked"):
            sock = server.connect().sock
            sock.settimeout(30)
            sock.sendall(b"GET /health HTTP/1.1\r\n\r\nPOST /v1/completions HTTP/1.1\r\n")
            assert b"200 OK" in sock.recv(4096)
            sock.sendall(f"{header}\r\nExpect: 100-continue\r\n\r\n".encode())
            assert sock.makefile().read().startswith("HTTP/1.1 401")
        connection = server.connect()
        connection.request("POST", PATH, iter([json.dumps(SHORT).encode(), b" "]), bearer("k"))
        assert connection.getresponse().status == 200


def test_uploads_share_one_bound_and_leave_room_for_others(serve):
    with serve("--max-body-bytes", 100_000, "--max-held-bytes", 3_500_000) as server:
        for _ in range(2):
            uploads = []
            for source in (None, None, None, OTHER):
                uploads.append(begin_upload(server, 100_000, source))
                assert server.ask(PATH, SHORT)[0] == 200
            statuses = []
            for upload in uploads:
                upload.send(b" ")
                statuses.append(upload.getresponse().status)
            assert statuses == [200, 200, 429, 200]


def begin_chunks(server):
    connection = server.connect()
    connection.sock.settimeout(30)
    connection.putrequest("POST", PATH)
    connection.putheader("Transfer-Encoding", "chunked")
    connection.endheaders()
    return connection


def end_chunks(connection, n_bytes):
    connection.send(b"%x\r\n%s\r\n0\r\n\r\n" % (n_bytes, json.dumps(SHORT).encode().ljust(n_bytes)))


@pytest.mark.parametrize(
    ("n_bytes", "flags"),
    [(100, []), (200_000, []), (50_000, ["--max-body-bytes", 60_000, "--max-held-bytes", 960_000])],
)
def test_many_chunked_bodies_at_once_are_all_taken(serve, n_bytes, flags):
    with serve(*flags) as server:
        uploads = [begin_chunks(server) for _ in range(40)]
        assert server.ask("/health")[0] == 200
        for upload in uploads:
            end_chunks(upload, n_bytes)
        assert [upload.getresponse().status for upload in uploads] == [200] * 40


@pytest.mark.parametrize("n_bytes", [40_000, 100_000])
def test_a_large_chunked_body_waits_for_room(serve, n_bytes):
    with serve("--max-body-bytes", 100_000, "--max-held-bytes", 1_600_000) as server:
        holder = begin_upload(server, 100_000)
        assert server.ask("/health")[0] == 200
        small, large = begin_chunks(server), begin_chunks(server)
        end_chunks(large, n_bytes)
        end_chunks(small, 100)
        assert small.getresponse().status == 200
        assert select.select([large.sock], [], [], 0.2)[0] == []
        holder.close()
        assert large.getresponse().status == 200


def test_a_chunk_whose_first_line_never_ends_is_cut_off(serve):
    with serve("--max-body-bytes", 1000) as server:
        upload = begin_chunks(server)
        with suppress(ConnectionError):
            upload.send(b"0" * 100_000)
        with pytest.raises(ConnectionError):
            upload.getresponse()


def test_a_slow_upload_keeps_its_place_against_a_client_with_many(serve):
    with serve("--max-connections", 4) as server:
        upload = begin_upload(server, 1000, OTHER)
        busy = [server.send(PATH, ENDLESS) for _ in range(3)]
        time.sleep(1.2)  # a connection that is idle for a second may lose its place
        status = server.ask(PATH, SHORT)[0]
        for one in busy:
            one.close()
        assert status == 429
        upload.send(b" ")
        assert upload.getresponse().status == 200


def test_an_answer_that_outgrows_the_bound_must_be_streamed(serve):
    request = SHORT | {"max_tokens": 100, "logprobs": 20}
    with serve("--max-body-bytes", 100_000, "--max-held-bytes", 1_600_000) as server:
        status, answer = server.ask(PATH, request)
        assert (status, "stream it" in answer["error"]["message"]) == (413, True)
        assert len(events(server.ask(PATH, request | {"stream": True})[1])) == 100


def test_idle_connections_keep_out_neither_health_nor_others(serve):
    with serve("--max-connections", 4) as server:
        idle = [server.connect() for _ in range(4 + 200)]
        assert server.ask("/health")[0] == 200
        assert server.ask(PATH, SHORT, source=OTHER)[0] == 200
        assert idle[0].sock.recv(1) == b""


def test_damaged_heads_harm_nobody(serve):
    draw = random.Random(0)
    body = json.dumps(SHORT)
    whole = (
        f"POST {PATH} HTTP/1.1\r\nAuthorization: Bearer k\r\nContent-Length: {len(body)}\r\n\r\n"
        f"{body}POST {PATH} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    ).encode()
    pieces = [b"", b"\0", b"\n", b"\r\n", b"\r\n ", b":", b"-", b"9" * 30, b"a:\n" * 300]
    with serve("--api-key", "k", "--quiet") as server:
        for _ in range(500):
            text = bytearray(whole)
            for _ in range(draw.randrange(3)):
                at = draw.randrange(len(text))
                text[at : at + draw.randrange(3)] = draw.choice(pieces)
            with server.connect().sock as sock:
                sock.sendall(text)
                sock.settimeout(0.003)
                try:
                    while sock.recv(4096):
                        pass
                except (TimeoutError, ConnectionResetError):
                    pass
        assert server.ask(PATH, SHORT, **{f"h{i}": "" for i in range(300)})[0] == 400
        assert server.ask(PATH, SHORT, **bearer("k"))[0] == 200
        wait_until(lambda: "isobatch_connections 1\n" in server.ask("/metrics", **bearer("k"))[1])
