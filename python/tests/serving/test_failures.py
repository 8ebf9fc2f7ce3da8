"""Loads that cannot succeed, and blocks that nobody comes for."""

import json
import signal

import models
import pytest
from servers import PATIENCE, Failed, completion, until


def spoilt(params, other):
    """Yields what a confused proxy or a curious client might send. other is the ticket of another prompt."""
    blocks, name = params["remote_block_ids"], params["remote_request_id"]
    yield {"do_remote_prefill": True}
    for key, values in {
        "remote_block_ids": (None, blocks[0], [[-1]], [["x"]]),
        "remote_request_id": ("", 7, name[:-64] + other["remote_request_id"][-64:-32] + name[-32:]),
        "remote_engine_id": ("another", None),
        "remote_port": (0, 1 << 40, "80"),
        "remote_host": ("", "127.0.0.1\0", ["127.0.0.1"]),
    }.items():
        yield from (params | {key: value} for value in values)


def refuses(decode, prompt, params):
    try:
        decode.answer(prompt, params)
    except Failed:
        return True
    return False


def test_a_failed_load_follows_vllms_policy(serve, tiny):
    servers = (
        serve(tiny(), "kv_producer"),
        serve(tiny(), "kv_consumer"),
        serve(tiny(), "kv_consumer", policy="recompute"),
    )
    prefill, failing, recomputing = (server.ready() for server in servers)
    prompt = models.tokens(90)
    expected = prefill.answer(prompt)
    for case in range(len(list(spoilt(*[prefill.prefill(prompt)] * 2)))):
        for decode in failing, recomputing:
            params = list(spoilt(prefill.prefill(prompt), prefill.prefill(models.tokens(90, 1))))[case]
            if decode is failing:
                with pytest.raises(Failed, match="^500"):
                    decode.answer(prompt, params)
            else:
                assert decode.answer(prompt, params) == expected, params
    assert failing.metric("tutti_loads_total", outcome="failed") == failing.metric("tutti_loads_total") == case + 1
    assert recomputing.metric("tutti_loads_total", outcome="succeeded") == 0

    # A prompt is computed if its ticket is for another, as those of all prompts but one in a list are.
    params = prefill.prefill(prompt)
    for foreign in (
        prefill.prefill(models.tokens(90, 1)),
        params | {"remote_block_ids": [params["remote_block_ids"][0][::-1]]},
    ):
        assert failing.answer(prompt, foreign) == expected
    assert failing.metric("tutti_foreign_tickets_total") == 2

    # A ticket is good for one load, and for one run of the prefill server.
    used, unused = prefill.prefill(prompt), prefill.prefill(other := models.tokens(90, 2))
    assert failing.answer(prompt, used) == expected
    until("it is released", lambda: refuses(failing, prompt, used))
    prefill.kill()
    prefill.start()
    fresh = prefill.ready().prefill(other)
    with pytest.raises(Failed):
        failing.answer(other, unused | {key: fresh[key] for key in ("remote_port", "remote_engine_id")})
    assert failing.answer(other, prefill.prefill(other)) == prefill.answer(other)
    failing.await_free_blocks()
    recomputing.await_free_blocks()


def test_engines_that_differ_are_refused_at_the_handshake(serve, tiny):
    prefill = serve(tiny(), "kv_producer")
    others = {
        "the model is": serve(tiny("sliding"), "kv_consumer"),
        "dtype is torch.float32 there and torch.float16 here": serve(tiny(), "kv_consumer", "--dtype", "float16"),
        "of 64 tokens a block": serve(tiny(), "kv_consumer", "--block-size", 64),
    }
    prompt = models.tokens(90)
    for words, decode in others.items():
        with pytest.raises(Failed):
            decode.ready().answer(prompt, prefill.ready().prefill(prompt))
        assert words in decode.log.read_text() and decode.metric("tutti_received_bytes_total") == 0
    prefill.await_free_blocks()
    assert prefill.metric("tutti_handoffs_total", outcome="released") == len(others)


def queue(prefill, decode, prompt, params=None):
    """Has a request wait behind others, in a decode server that runs one at a time. It returns the connections."""
    ahead = [decode.send("/v1/completions", completion([1], None, 500)) for _ in range(100)]
    until("the others have come", lambda: decode.metric("num_requests_waiting") > 90)
    claims = prefill.metric("tutti_claims_total")
    waiting = decode.send("/v1/completions", completion(prompt, params or prefill.prefill(prompt), 8))
    until("its blocks are claimed", lambda: prefill.metric("tutti_claims_total") > claims)
    return waiting, ahead


def handoffs(prefill, outcome):
    return prefill.metric("tutti_handoffs_total", outcome=outcome)


def test_blocks_are_held_while_a_request_waits_and_no_longer(serve, tiny):
    brief, prompt = {"kv_lease_duration": 3}, models.tokens(90)
    servers = (
        serve(tiny(), "kv_producer", extra=brief),
        serve(tiny(), "kv_producer", extra={"kv_lease_duration": 3600}),
        serve(tiny(), "kv_consumer", "--max-num-seqs", 1, extra=brief),
    )
    prefill, patient, decode = (server.ready() for server in servers)

    waiting, ahead = queue(prefill, decode, prompt)
    for unclaimed in 1, 2:  # These leases run out one after the other.
        prefill.prefill(models.tokens(50))
        until("it expires", lambda count=unclaimed: handoffs(prefill, "expired") == count)
    for connection in ahead:
        connection.close()
    assert waiting.getresponse().status == 200
    prefill.await_free_blocks()

    with pytest.raises(Failed, match="^400"):  # The server rejects it before it reaches the engine.
        decode.complete(prompt, patient.prefill(prompt), tokens=1000)
    waiting, ahead = queue(patient, decode, prompt)
    waiting.close()
    patient.await_free_blocks()
    assert handoffs(patient, "released") == 2

    ahead += queue(patient, decode, prompt), queue(prefill, decode, prompt)
    decode.signal(signal.SIGSTOP)
    prefill.await_free_blocks()
    assert handoffs(prefill, "expired") == 3
    decode.kill()
    patient.await_free_blocks()
    assert handoffs(patient, "decoder_gone") == 1


def test_a_ticket_may_be_shared_between_engines_or_come_home(serve, tiny):
    servers = (
        serve(tiny(), "kv_both", extra={"kv_lease_duration": 3600}, multi=True),
        serve(tiny(), "kv_consumer", "--max-num-seqs", 1),
        serve(tiny(), "kv_consumer", multi=True),
    )
    both, busy, idle = (server.ready() for server in servers)
    prompt = models.tokens(90)
    expected = both.answer(prompt)
    assert both.answer(prompt, both.prefill(prompt)) == expected
    both.await_free_blocks()

    # Under data parallelism, the samples of one request reach several engines.
    waiting, ahead = queue(both, busy, prompt, params := both.prefill(prompt))
    assert idle.answer(prompt, params) == idle.answer(prompt, params) == expected
    for connection in ahead:
        connection.close()
    assert waiting.getresponse().status == 200
    both.await_free_blocks()
    samples = completion(prompt, both.prefill(prompt), 8) | {"n": 3, "temperature": 1}
    choices = json.loads(idle.call("/v1/completions", samples))["choices"]
    assert [choice["token_ids"] for choice in choices] == [expected.tokens] * 3
    both.await_free_blocks()
    assert handoffs(both, "released") == 3 and idle.metric("tutti_loads_total", outcome="succeeded") == 5


def test_a_server_that_is_set_up_wrongly_does_not_start(serve, tiny):
    for words, server in {
        "TUTTI_SECRET": serve(tiny(), "kv_both", environment={"TUTTI_SECRET": ""}),
        "kv_lease_duration is 'soon'": serve(tiny(), "kv_both", extra={"kv_lease_duration": "soon"}),
    }.items():
        server.process.join(PATIENCE)
        assert server.process.exitcode and words in server.log.read_text().partition("InvalidArgument")[2]
