"""Streams whose pieces hold several tokens, and the metrics of drafts."""

from served import events

LOOP = dict(prompt="a", max_tokens=80, logprobs=1, seed=1, allowed_token_ids=[70], stream=True)


def stream(server):
    connection = server.send("/v1/completions", LOOP)
    pieces = [event["choices"][0] for event in events(connection.getresponse().read().decode())]
    connection.close()
    lists = {
        key: [item for piece in pieces for item in piece["logprobs"][key]]
        for key in pieces[0]["logprobs"]
    }
    return "".join(piece["text"] for piece in pieces), lists


def test_drafts_are_counted_and_leave_a_stream_as_it_was(serve, chat_model):
    with (
        serve("--speculate", "off") as plain,
        serve("--draft-model", chat_model) as server,
    ):
        assert stream(server) == stream(plain)
        assert plain.figure("drafted_tokens_total") == 0
        assert 0 < server.figure("accepted_tokens_total") <= server.figure("drafted_tokens_total")
