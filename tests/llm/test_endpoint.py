"""The model layer against a loopback server that behaves, in turn, like each real one."""

import asyncio
import socket
import threading
import time

import pytest

from kerneltui.llm.connect import connect, parse_model
from kerneltui.llm.interface import ModelUnavailableError, ReplyLostError, RequestFailedError
from kerneltui.llm.openai.dialect import first_dialect
from kerneltui.llm.openai.endpoint import FREE_TRIES, context_length, list_models
from kerneltui.llm.openai.throttle import Throttle, back_off
from kerneltui.records.errors import InputError
from kerneltui.records.models import ModelSpec, Prompt, Usage
from tests.endpoint import Endpoint, HttpAnswer, Stream, chunk

PROMPT = Prompt("write", "You write kernels.", "Write a softmax.")
KEY = "secret-0123456789-abcdefghij"
both_apis = pytest.mark.parametrize("api", ["chat", "responses"])


async def ask(model, prompt=PROMPT):
    return await model.ask(prompt, lambda text: None)


@both_apis
async def test_a_reply_streams_with_its_task_and_usage(serve, api):
    model, endpoint = serve(Stream("x" * 1000, thinking="hmm."), api=api)
    shown = []
    reply = await model.ask(PROMPT, shown.append)
    assert (reply.text, reply.cut_off) == ("x" * 1000, False)
    assert reply.usage == Usage(input_tokens=9, output_tokens=251)
    assert shown[-1] == f"<think>\nhmm.\n</think>\n{reply.text}"
    assert (endpoint.requests[0].task, endpoint.requests[0].prompt) == ("write", f"{PROMPT.system}\n\n{PROMPT.user}")


async def test_text_shows_before_the_reply_ends_and_never_with_part_of_a_key(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    seen, shown = threading.Event(), []
    model, _ = serve(Stream(events=[chunk(f"a {KEY[:15]}"), lambda: seen.wait(20), chunk(f"{KEY[15:]} b", "stop")]))
    reply = await model.ask(PROMPT, lambda text: (shown.append(text), seen.set()))
    assert shown[0] == "a "
    assert reply.text == shown[-1] == "a [key] b"


async def test_only_fields_that_every_server_takes_are_sent(serve):
    model, endpoint = serve("ok")
    await ask(model, Prompt("ideas", "stable", "changing"))
    body = endpoint.requests[0].body
    assert set(body) == {"model", "messages", "stream", "stream_options"}  # no n, stop, temperature, response_format
    assert body["messages"][0] == {"role": "system", "content": "stable"}


async def test_fields_that_were_asked_for_are_sent(serve):
    model, endpoint = serve("ok", extra={"temperature": 0.7})
    await ask(model)
    assert endpoint.requests[0].body["temperature"] == 0.7


async def test_a_model_offered_only_on_responses_moves_there_and_is_not_stored(serve):
    refusal = HttpAnswer(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    model, endpoint = serve(refusal, "ok", max_output_tokens=99, extra={"store": True})
    assert [(await ask(model)).text for _ in range(2)] == ["ok", "ok"]
    assert [request.path for request in endpoint.requests] == ["/v1/chat/completions", *["/v1/responses"] * 2]
    assert (endpoint.requests[1].body["store"], endpoint.requests[1].body["max_output_tokens"]) == (False, 99)


async def test_the_cap_goes_by_the_name_that_ollama_reads_until_a_server_refuses_it(serve):
    refusal = HttpAnswer(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    model, endpoint = serve(refusal, "ok", max_output_tokens=50)
    await ask(model)
    caps = [{name: value for name, value in r.body.items() if "max" in name} for r in endpoint.requests]
    assert caps == [{"max_tokens": 50}, {"max_completion_tokens": 50}]
    assert first_dialect(model.spec, "https://api.openai.com/v1").cap_field == "max_completion_tokens"


async def test_a_server_that_ignores_the_cap_is_hung_up_on(serve):
    model, _ = serve("word " * 10_000, max_output_tokens=50)
    reply = await ask(model)
    assert reply.cut_off and len(reply.text) < 1000


async def test_gemini_refuses_an_unknown_field_in_a_list_of_errors(serve):
    error = {"code": 400, "message": 'Unknown name "stream_options": Cannot find field.', "status": "INVALID_ARGUMENT"}
    model, endpoint = serve(HttpAnswer(400, body=[{"error": error}]), "ok")
    reply = await ask(model)
    assert "stream_options" not in endpoint.requests[1].body
    assert reply.usage.estimated and reply.usage.input_tokens > 0


async def test_a_model_that_may_not_stream_is_asked_for_the_whole_reply(serve):
    whole = {"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 7}}
    model, endpoint = serve(
        HttpAnswer(400, "Your organization must be verified to stream this model."), HttpAnswer(200, body=whole)
    )
    reply = await ask(model)
    assert (reply.text, reply.usage.input_tokens, endpoint.requests[1].body["stream"]) == ("ok", 7, False)


async def test_a_whole_response_is_read(serve):
    whole = {"status": "completed", "output": [{"type": "reasoning"}, {"type": "message", "content": [{"text": "ok"}]}]}
    model, _ = serve(HttpAnswer(200, body=whole), api="responses")
    assert (await ask(model)).text == "ok"


@pytest.mark.parametrize(
    ("api", "reported", "usage"),
    [
        (
            "chat",
            {"prompt_tokens": 90, "prompt_tokens_details": {"cached_tokens": 64}}
            | {"completion_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 20}, "total_tokens": 120},
            Usage(90, 64, 30, 20),
        ),
        (
            "responses",
            {"input_tokens": 90, "input_tokens_details": {"cached_tokens": 64}}
            | {"output_tokens": 30, "output_tokens_details": {"reasoning_tokens": 20}},
            Usage(90, 64, 30, 20),
        ),
        ("chat", {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 600}, Usage(90, 0, 510, 500)),
        ("chat", {"prompt_tokens": 90, "completion_tokens": 10, "prompt_cache_hit_tokens": 64}, Usage(90, 64, 10)),
        ("chat", {"prompt_tokens": 90, "completion_tokens": 10, "cost": 0.25}, Usage(90, 0, 10, 0, 0.25)),
        ("chat", {"prompt_tokens": "many", "completion_tokens": -1}, Usage(11, 0, 1, estimated=True)),
    ],
    ids=["openai", "responses", "gemini", "deepseek", "openrouter", "nonsense"],
)
async def test_usage_as_each_server_reports_it(serve, api, reported, usage):
    model, _ = serve(Stream("ok", usage=reported), api=api)
    assert (await ask(model)).usage == usage


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_thinking_stays_out_of_the_reply(serve, field):
    model, _ = serve(Stream("ok", thinking="```cuda\ndraft\n```", thinking_field=field))
    assert (await ask(model)).text == "ok"


@both_apis
async def test_reasoning_that_uses_the_whole_cap_is_paid_for_and_not_retried(serve, api):
    model, endpoint = serve(Stream(thinking="hmm " * 100, finish="length"), api=api)
    with pytest.raises(RequestFailedError, match="whole output cap") as raised:
        await ask(model)
    assert raised.value.usage.output_tokens == 100 and len(endpoint.requests) == 1


@both_apis
async def test_a_reply_that_reached_the_cap_says_so(serve, api):
    model, _ = serve(Stream("half", finish="length"), api=api)
    assert (await ask(model)).cut_off


async def test_llama_cpp_calls_a_response_complete_that_reached_the_cap(serve):
    model, _ = serve("x" * 96, api="responses", max_output_tokens=24)
    assert (await ask(model)).cut_off


async def test_vllm_without_room_for_the_cap_is_asked_without_it(serve):
    refusal = HttpAnswer(
        400, "'max_tokens' or 'max_completion_tokens' is too large. The maximum context length is 8192."
    )
    model, endpoint = serve(refusal, "ok", max_output_tokens=8000)
    assert (await ask(model)).text == "ok"
    assert not any("max" in name for name in endpoint.requests[1].body)


@pytest.mark.parametrize(
    "fault",
    [
        HttpAnswer(429, "Rate limit reached"),
        HttpAnswer(429, body=[{"error": {"code": 429, "message": "You exceeded your current quota, check billing"}}]),
        HttpAnswer(500),
        HttpAnswer(502, body="<html><h1>Bad Gateway</h1></html>", headers={"Content-Type": "text/html"}),
        HttpAnswer(529, "Overloaded"),
        HttpAnswer(200, body={"error": {"code": 502, "message": "Provider returned error"}}),
        Stream(events=[{"error": {"code": "server_error", "message": "Provider disconnected"}}]),
        Stream(events=[chunk(finish="error")]),
    ],
)
async def test_passing_faults_that_cost_nothing_are_retried(serve, fault):
    model, endpoint = serve(fault, fault, "ok")
    billable = []
    assert (await model.ask(PROMPT, lambda text: None, on_billable=billable.append)).text == "ok"
    assert len(endpoint.requests) == 3 and billable == [True, False, True, False, True]


@pytest.mark.parametrize(
    "fault",
    [
        HttpAnswer(504),
        HttpAnswer(200, body={"choices": None}),
        Stream("half", broken=True),
        Stream(events=[chunk("half"), {"error": {"code": "server_error", "message": "Provider disconnected"}}]),
        Stream(events=[chunk("half", "error")]),
        Stream(events=[chunk("half"), '{"choices": [{"del']),
        HttpAnswer(200, body="data: {}\n\n", headers={"Content-Type": "text/event-stream", "Content-Length": 999}),
    ],
)
async def test_a_try_that_may_have_been_billed_is_left_to_the_caller_to_repeat(serve, fault):
    model, endpoint = serve(fault, "ok")
    with pytest.raises(ReplyLostError) as raised:
        await ask(model)
    assert len(endpoint.requests) == 1 and not raised.value.bill_known


@both_apis
async def test_a_broken_stream_is_charged_as_an_estimate(serve, api):
    model, _ = serve(Stream("x" * 330, broken=True), api=api, usd_per_million_input=0, usd_per_million_output=1e6)
    with pytest.raises(ReplyLostError) as raised:
        await ask(model)
    assert raised.value.usage.estimated and raised.value.usage.cost_usd == 100
    assert isinstance(raised.value.final, RequestFailedError) and "breaking off" in str(raised.value.final)


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (HttpAnswer(429, "You exceeded your current quota", "insufficient_quota"), ModelUnavailableError, "is spent"),
        (HttpAnswer(200, body={"error": {"code": 402, "message": "No credits"}}), ModelUnavailableError, "is spent"),
        (HttpAnswer(400, "Your credit balance is too low"), ModelUnavailableError, "is spent"),
        (
            HttpAnswer(400, body=[{"error": {"message": "API key not valid."}}]),
            ModelUnavailableError,
            "Set OPENAI_API_KEY",
        ),
        (HttpAnswer(404, "The model `o3` does not exist", "model_not_found"), ModelUnavailableError, "has no model"),
        (HttpAnswer(404, "Not Found"), ModelUnavailableError, "end in /v1"),
        (HttpAnswer(200, body="<html>", headers={"Content-Type": "text/html"}), ModelUnavailableError, "web page"),
        (HttpAnswer(429, "Daily limit", headers={"Retry-After": 9000}), ModelUnavailableError, "Daily limit"),
        (HttpAnswer(400, "the request exceeds the available context size"), RequestFailedError, "does not fit"),
        (HttpAnswer(400, "Invalid prompt"), RequestFailedError, "Invalid prompt"),
        (Stream(finish="content_filter"), RequestFailedError, "content_filter"),
    ],
)
async def test_lasting_faults_are_explained_and_not_retried(serve, fault, error, words):
    model, endpoint = serve(fault)
    with pytest.raises(error, match=words):
        await ask(model)
    assert len(endpoint.requests) == 1


async def test_a_server_that_fails_everything_is_unavailable(serve):
    model, _ = serve(HttpAnswer(500))
    with pytest.raises(ModelUnavailableError, match="keeps failing"):
        await ask(model)


async def test_a_server_that_fails_one_prompt_costs_that_request(serve):
    other_done = threading.Event()
    model, _ = serve(lambda task, prompt: other_done.wait(20) and HttpAnswer(500) if task == "repair" else "ok")
    failing = asyncio.create_task(ask(model, Prompt("repair", "", "poison")))
    await ask(model)
    other_done.set()
    with pytest.raises(RequestFailedError):
        await failing


async def test_a_dead_endpoint_is_unavailable_until_it_returns(serve):
    model, endpoint = serve("ok")
    endpoint.__exit__()
    with socket.socket() as keeper:  # it does not listen, and keeps the port from being given to another test
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", endpoint.port))
        for call in (model.check(), ask(model)):
            with pytest.raises(ModelUnavailableError, match="cannot reach"):
                await call
        with Endpoint(lambda task, prompt: "back", port=endpoint.port):
            assert (await ask(model)).text == "back"


async def test_retry_after_is_obeyed(serve):
    model, _ = serve(HttpAnswer(429, headers={"Retry-After": 0.3}), "ok")
    started = time.monotonic()
    await ask(model)
    assert time.monotonic() - started >= 0.3


async def test_concurrency_falls_to_what_the_endpoint_takes(serve):
    seats, refused = threading.Semaphore(3), threading.Event()

    def respond(task, prompt):
        if not seats.acquire(blocking=False):
            refused.set()
            return HttpAnswer(429)
        refused.wait(20)
        seats.release()
        return "ok"

    model, _ = serve(respond)
    assert {reply.text for reply in await asyncio.gather(*(ask(model) for _ in range(24)))} == {"ok"}
    assert model._throttle.limit < 24


async def test_a_rate_limit_pauses_the_search_only_when_nothing_gets_through(serve):
    loop = asyncio.get_running_loop()

    def respond(task, prompt):
        if task == "write" or len(endpoint.prompts("repair")) > 2 * FREE_TRIES["busy"]:
            return "ok"
        asyncio.run_coroutine_threadsafe(ask(model), loop)
        return HttpAnswer(429)

    model, endpoint = serve(respond)
    assert (await ask(model, Prompt("repair", "", "unlucky"))).text == "ok"
    blocked, _ = serve(HttpAnswer(429, headers={"Retry-After": 0}))
    with pytest.raises(ModelUnavailableError, match="rate limit"):
        await ask(blocked)


async def test_a_wide_round_goes_out_at_once(serve):
    together = threading.Barrier(32, timeout=30)
    model, _ = serve(lambda task, prompt: str(together.wait()))
    assert len({reply.text for reply in await asyncio.gather(*(ask(model) for _ in range(32)))}) == 32


async def test_the_throttle_halves_once_for_a_burst_and_recovers():
    throttle = Throttle(4)
    async with throttle.slot() as a, throttle.slot() as b, throttle.slot(), throttle.slot():
        throttle.pushed_back(a)
        throttle.pushed_back(b)
    assert throttle.limit == 2
    for _ in range(20):
        throttle.succeeded()
    assert throttle.limit == 4
    assert back_off(1) < back_off(2) < back_off(3) < back_off(99) <= 75


async def test_cancelling_frees_the_slot(serve):
    release, started = threading.Event(), asyncio.Event()
    model, _ = serve(Stream(events=[chunk("a"), lambda: release.wait(20)]), "ok", max_concurrent=1)
    held = asyncio.create_task(model.ask(PROMPT, lambda text: started.set()))
    await started.wait()
    held.cancel()
    assert (await ask(model)).text == "ok" and held.cancelled()
    release.set()


async def test_a_refused_key_is_not_repeated(serve, monkeypatch):
    monkeypatch.setenv("MY_PASS", f"{KEY}\n")
    model, _ = serve("ok", key="another", key_env="MY_PASS")
    for call in (model.check(), ask(model)):
        with pytest.raises(ModelUnavailableError, match=r"refused the key.*\[key\].*Check MY_PASS") as raised:
            await call
        assert raised.value.__cause__ is None


async def test_a_starred_key_and_escape_codes_are_dropped_from_errors(serve):
    model, _ = serve(HttpAnswer(401, "Incorrect API key provided: sk-proj-********wxyz.\x1b[2J"))
    with pytest.raises(ModelUnavailableError) as raised:
        await ask(model)
    assert "wxyz" not in str(raised.value) and "\x1b" not in str(raised.value)


async def test_each_model_sends_only_its_own_key(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model, endpoint = serve("ok", key_env="UNSET_KEY")
    await ask(model)
    assert KEY not in str(endpoint.requests[0].headers)


async def test_a_placeholder_key_is_left_in_code(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "x")
    model, _ = serve("x = max(x)")
    assert (await ask(model)).text == "x = max(x)"


async def test_a_character_split_over_two_chunks_is_joined(serve):
    model, _ = serve(Stream(events=[chunk("\ud83d"), chunk("\ude80 \ud83d", "stop")]))
    assert (await ask(model)).text == "🚀 \ufffd"


async def test_models_and_their_context_come_from_the_endpoint(serve):
    model, endpoint = serve("ok", models=["models/b", {"id": "test-model", "max_model_len": 8192}])
    await model.check()
    assert await list_models(model.spec) == ["b", "test-model"]
    assert await context_length(model.spec) == 8192
    assert not endpoint.requests


@pytest.mark.parametrize("models", [["full-name"], HttpAnswer(404), HttpAnswer(403, "Missing scopes: api.model.read")])
async def test_an_unlisted_name_is_left_to_the_server(serve, models):
    model, _ = serve("ok", models=models)
    await model.check()
    assert (await ask(model)).text == "ok"


async def test_a_retired_name_gets_the_nearest_ones(serve):
    model, _ = serve(HttpAnswer(404, "The model `big-1` does not exist"), models=["tiny", "big-2"], name="big-1")
    await model.check()
    with pytest.raises(ModelUnavailableError, match="nearest that it has: big-2"):
        await ask(model)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://h/v1", "http://h:port/v1", "http://[", "http://u:pw@h/v1"])
def test_a_bad_address_is_refused(url):
    with pytest.raises(InputError, match="address") as raised:
        parse_model("m", url)
    assert "pw" not in str(raised.value)


def test_the_address_comes_from_the_flag_then_the_environment():
    assert parse_model("m", "http://127.0.0.1:1/v1/chat/completions/").base_url == "http://127.0.0.1:1/v1"
    assert parse_model("m", None).base_url == "http://127.0.0.1:9/v1"


def test_a_key_that_cannot_be_sent_is_refused(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "“quoted”")
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        connect(ModelSpec("m"))
