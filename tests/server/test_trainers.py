"""The routes for remote trainers, with the bodies that prime-rl and SkyRL send."""

import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from served import Server, events, wait_until

from support import tiny_models

GENERATE = "/inference/v1/generate"
FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in ("first", "second"))
ORDERS = ["/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache", "/update_weights"]
ORDERS += ["/collective_rpc"]
PROMPT = list(range(3, 80))
N_LONG = 1000


def rollout(stream=False, **params):
    params = dict(seed=1, max_tokens=8, logprobs=1, ignore_eos=True) | params
    return dict(token_ids=PROMPT, sampling_params=params, stream=stream)


SHORT, LONG = rollout(), rollout(n=8, max_tokens=N_LONG, logprobs=0)
ENDLESS = dict(max_tokens=50_000, logprobs=None)


class Trained(Server):
    def __init__(self, isobatch, folder, *flags):
        keys = ("--trainer-routes", "--api-key", "first", "--api-key", "second")
        sizes = ("--config", "max_position_embeddings=100000", "--cache-tokens", 100_000)
        engine = ("--threads", 1, "--max-batch", 1)
        super().__init__(isobatch.path, "--model", folder, *keys, *sizes, *engine, *flags)

    def ask(self, path, body=None, source=None, **headers):
        return super().ask(path, body, source, **(headers or FIRST))

    def order(self, path, body=b""):
        status, answer = self.ask(path, body)
        assert status == 200, answer
        return answer

    def update(self, folder):
        return self.order("/update_weights", {"weight_dir": str(folder)})

    def sample(self, body=SHORT):
        return essence(self.order(GENERATE, body))

    def begin(self, body, n_tokens=1):
        before = self.figure("generated_tokens_total")
        connection = self.send(GENERATE, body, **SECOND)
        wait_until(lambda: self.figure("generated_tokens_total") >= before + n_tokens)
        return connection


def essence(answer):
    return answer["system_fingerprint"], answer["choices"], answer["usage"]["completion_tokens"]


def finish(connection):
    text = connection.getresponse().read().decode()
    connection.close()
    return events(text) if text.startswith("data:") else json.loads(text)


@pytest.fixture(scope="module")
def trained(chat_model, tmp_path_factory):
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("trained") / "model")
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(2)
    for name, old in tensors.items():
        tensors[name] = (old + 0.05 * torch.randn(old.shape, generator=generator)).to(old.dtype)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def fresh(isobatch, chat_model, trained):
    answers = {}
    for age, folder in ("old", chat_model), ("new", trained):
        with Trained(isobatch, folder) as server:
            answers[age], answers[f"{age} long"] = server.sample(), server.sample(LONG)
    assert answers["old"][0] != answers["new"][0]
    assert answers["old"][1] != answers["new"][1]
    return answers


@pytest.fixture
def server(isobatch, chat_model):
    with Trained(isobatch, chat_model) as started:
        yield started


def test_routes_need_the_flag_and_orders_the_first_key(isobatch, chat_model, serve, server):
    words = [isobatch.path, "serve", "--model", chat_model, "--port", "0", "--trainer-routes"]
    keyless = subprocess.run(words, capture_output=True, text=True, timeout=60, check=False)
    assert keyless.returncode != 0
    assert "needs --api-key" in keyless.stderr
    with serve("--api-key", "first") as plain:
        assert {plain.ask(path, b"", **FIRST)[0] for path in [*ORDERS, GENERATE]} == {404}
    assert {server.ask(path, b"", **SECOND)[0] for path in ORDERS} == {403}
    assert {server.ask(path, b"", Authorization="Bearer x")[0] for path in ORDERS} == {401}
    assert server.ask("/is_paused", **SECOND) == (200, {"is_paused": False})
    assert server.ask("/get_world_size", **SECOND) == (200, {"world_size": 1})


def test_tokens_give_what_a_completion_gives(server):
    params = dict(min_tokens=1, skip_special_tokens=True, include_stop_str_in_output=True)
    params |= dict(top_k=-1, min_p=0.0, stop=None, stop_token_ids=[2], prompt_logprobs=1, n=2)
    body = rollout(**params) | dict(request_id="r", cache_salt="7", priority=0)
    answer = server.order(GENERATE, body)
    same = dict(body["sampling_params"], prompt=PROMPT, return_token_ids=True)
    completions = server.order("/v1/completions", same)["choices"]
    assert answer["request_id"] == "r"
    assert answer["prompt_logprobs"] == completions[0]["prompt_logprobs"]
    assert [int(next(iter(one))) for one in answer["prompt_logprobs"][1:]] == PROMPT[1:]
    for choice, completion in zip(answer["choices"], completions, strict=True):
        content = choice["logprobs"]["content"]
        assert choice["token_ids"] == completion["token_ids"]
        assert [one["token"] for one in content] == [f"token_id:{i}" for i in choice["token_ids"]]
        assert [one["logprob"] for one in content] == completion["logprobs"]["token_logprobs"]
    chunks = finish(server.send(GENERATE, rollout(stream=True), **FIRST))
    streamed = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert streamed == server.sample()[1][0]["token_ids"]


def test_wrong_orders_are_refused_by_name(server, fresh):
    for path, body, cause in [
        ("/pause?mode=later", b"", "mode"),
        ("/pause?soon=1", b"", "soon"),
        ("/pause?mode", b"", "query"),
        ("/pause", {"mode": "keep"}, "mode"),
        ("/sleep?level=3", b"", "level"),
        ("/wake_up?tags=all", b"", "tags"),
        ("/update_weights", b"{", "JSON"),
        ("/update_weights", {"update_info": {"names": []}}, "weight_dir"),
        ("/update_weights", {"weight_dir": ""}, "no folder"),
        ("/collective_rpc", {"method": "update_weights_nccl"}, "reload_weights"),
        (GENERATE, SHORT | {"features": {}}, "features"),
        (GENERATE, SHORT | {"token_ids": [[1], [2]]}, "token_ids"),
        (GENERATE, rollout(echo=True), "echo"),
        (GENERATE, [], "sampling_params"),
    ]:
        status, answer = server.ask(path, body)
        assert status == 400
        assert cause in answer["error"]["message"], (path, answer)
    assert server.sample() == fresh["old"]


def test_an_update_gives_a_fresh_servers_bits(server, fresh, chat_model, trained, tmp_path):
    assert server.sample() == fresh["old"]
    shutil.copy(trained / "model.safetensors", tmp_path)  # prime-rl writes no config
    assert server.update(tmp_path)["system_fingerprint"] == fresh["new"][0]
    assert server.sample() == fresh["new"]
    assert server.ask("/v1/models")[1]["data"][0]["system_fingerprint"] == fresh["new"][0]
    kwargs = {"weights_path": str(chat_model), "is_checkpoint_format": True}
    call = {"method": "reload_weights", "kwargs": kwargs}
    assert server.order("/collective_rpc", call)["results"] == [None]
    assert server.sample() == fresh["old"]


def bad_folders(trained, parent):
    tensors, last = load_file(trained / "model.safetensors"), "model.norm.weight"
    others = {name: tensor for name, tensor in tensors.items() if name != last}

    def write(name, content):
        (parent / name).mkdir()
        save_file(content, parent / name / "model.safetensors")
        return parent / name

    yield parent / "nowhere", "nowhere"
    yield write("a", others), f"{last} is missing"
    yield write("b", others | {last: tensors[last][1:].clone()}), last
    yield write("c", others | {last: tensors[last].int()}), "I32"
    yield write("d", tensors | {"model.layers.9.mlp.up_proj.weight": torch.ones(2, 2)}), "layers.9"
    file = write("e", tensors) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    yield file.parent, "model.safetensors"
    folder = write("f", others)
    (folder / "model.safetensors").rename(folder / "1.safetensors")
    shards = dict.fromkeys(others, "1.safetensors") | {last: "2.safetensors"}
    tiny_models.edit_json(folder / "model.safetensors.index.json", weight_map=shards)
    yield folder, "2.safetensors"
    folder = shutil.copytree(trained, parent / "g")
    tiny_models.edit_json(folder / "config.json", rms_norm_eps=0.5)
    yield folder, "config.json differs from the model's in rms_norm_eps"


def test_bad_updates_change_nothing_even_for_a_kept_stream(server, fresh, trained, tmp_path):
    stream = server.begin(LONG | {"stream": True})
    assert server.order("/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    n_generated = server.figure("generated_tokens_total")
    assert n_generated < 8 * N_LONG
    for folder, cause in bad_folders(trained, tmp_path):
        status, answer = server.ask("/update_weights", {"weight_dir": str(folder)})
        assert status == 400
        assert cause in answer["error"]["message"], answer
    assert not server.order("/reset_prefix_cache", {"reset_running_requests": False})["success"]
    assert server.figure("generated_tokens_total") == n_generated
    assert server.order("/resume") == {"status": "resumed"}
    tokens = [token for chunk in finish(stream) for token in chunk["choices"][0]["token_ids"]]
    assert tokens == [token for choice in fresh["old long"][1] for token in choice["token_ids"]]
    assert server.sample() == fresh["old"]


def test_a_kept_request_starts_again_on_new_weights(server, fresh, trained):
    kept = server.begin(LONG, N_LONG + 1)  # so one choice has ended
    server.order("/pause?mode=keep&clear_cache=false")
    late = server.send(GENERATE, SHORT, **SECOND)
    server.update(trained)
    assert server.order("/reset_prefix_cache", {"reset_running_requests": True})["success"]
    server.order("/resume")
    assert essence(finish(kept)) == fresh["new long"]
    assert essence(finish(late)) == fresh["new"]


def test_no_request_starts_again_twice(server, fresh, trained, chat_model):
    kept = server.begin(LONG)
    for folder in (trained, chat_model):
        server.order("/pause?mode=keep")
        server.update(folder)
        server.order("/resume")
    assert essence(finish(kept)) == fresh["new long"]


def test_a_config_may_differ_in_what_only_describes_its_saving(server, fresh, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "saved")
    notes = dict(transformers_version="9", dtype="float32", use_cache=False, pad_token_id=3)
    tiny_models.edit_json(folder / "config.json", remove=["attention_dropout"], step=7, **notes)
    server.update(folder)
    assert server.sample() == fresh["new"]


def test_a_kept_stream_ends_at_new_weights(server, fresh, trained):
    stream = server.begin(rollout(stream=True, **ENDLESS))
    server.order("/pause?mode=keep")
    server.update(trained)
    *chunks, last = finish(stream)
    assert {chunk["system_fingerprint"] for chunk in chunks} == {fresh["old"][0]}
    assert "the weights changed" in last["error"]["message"]


def test_running_requests_finish_before_an_update_or_a_waiting_pause(server, fresh, trained):
    running = server.begin(LONG)
    server.update(trained)
    assert essence(finish(running)) == fresh["old long"]
    running = server.begin(LONG)
    server.order("/pause?mode=wait")
    assert essence(finish(running)) == fresh["new long"]
    assert server.ask("/is_paused")[1]["is_paused"]


def test_an_aborted_request_keeps_its_tokens(server, fresh):
    running = server.begin(rollout(n=3, **ENDLESS), 8)
    server.order("/pause")
    choices = finish(running)["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["abort"] * 3
    assert choices[0]["token_ids"][:8] == fresh["old"][1][0]["token_ids"]
    assert choices[2]["token_ids"] == []


def test_sleeping_and_waking(server, fresh, trained):
    server.order("/sleep?level=1")
    waiting = server.send(GENERATE, SHORT, **SECOND)
    assert server.ask("/health")[0] == 200
    assert server.ask("/update_weights", {"weight_dir": str(trained)})[0] == 400
    server.order("/wake_up")
    assert essence(finish(waiting)) == fresh["old"]

    server.order("/sleep?level=2")
    server.order("/wake_up")
    assert "discarded" in server.ask(GENERATE, SHORT)[1]["error"]["message"]
    server.order("/sleep?level=2")
    server.order("/wake_up?tags=weights")
    waiting = server.send(GENERATE, SHORT, **SECOND)
    server.update(trained)
    assert server.ask("/is_sleeping")[1]["is_sleeping"]
    server.order("/wake_up?tags=kv_cache")
    assert essence(finish(waiting)) == fresh["new"]


def test_a_draft_model_sleeps_and_wakes_too(isobatch, chat_model, trained, fresh):
    with Trained(isobatch, chat_model, "--draft-model", chat_model) as server:
        server.order("/sleep?level=2")
        server.order("/wake_up")
        server.update(trained)
        assert server.sample() == fresh["new"]


def test_a_reset_forgets_prefixes(server):
    def count_cached():
        return server.order(GENERATE, SHORT)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert count_cached() == 0 < count_cached()
    assert server.order("/reset_prefix_cache")["success"]
    assert count_cached() == 0


def test_orders_pass_when_held_requests_have_every_connection(isobatch, chat_model, trained, fresh):
    with Trained(isobatch, chat_model, "--max-connections", 2) as server:
        server.order("/pause")
        held = [server.send(GENERATE, SHORT, **FIRST) for _ in range(2)]
        wait_until(lambda: server.ask("/is_paused")[0] == 429)
        server.update(trained)
        server.order("/resume")
        assert [essence(finish(one)) for one in held] == [fresh["new"]] * 2


@pytest.mark.parametrize(("order", "status"), [("/pause", 200), ("/sleep", 503)])
def test_a_signal_answers_held_requests(server, order, status):
    server.order(order)
    held = server.send(GENERATE, SHORT, **SECOND)
    wait_until(lambda: server.figure("sequences_waiting") == 1)
    server.process.terminate()
    assert held.getresponse().status == status
    held.close()
    assert server.process.wait(60) == 0
