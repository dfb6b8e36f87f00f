"""A server whose real window is far smaller than the configured one."""

import json
from itertools import count

import pytest
from support.server import Response, calls, delta, refuses, says, stream, usage

from quire.models.refusal_patterns import find_overflow

NO_FOLDING = {"context": {"workingSet": {"policy": "structural-v1"}}}
REAL = 8_192
JSON = {"Content-Type": "application/json"}


def body(value, status=400):
    return Response([json.dumps(value)], status, JSON)


def llama_cpp(n):
    kind = "exceed_context_size_error"
    said = "the request exceeds the available context size"
    return {"error": {"type": kind, "message": said, "n_prompt_tokens": n, "n_ctx": REAL}}


REFUSALS = {
    "llama.cpp": lambda n: body(llama_cpp(n)),
    "llama.cpp, once": lambda n: refuses(500, "the request exceeds the available context size"),
    "vLLM": lambda n: body(
        {
            "object": "error",
            "message": f"This model's maximum context length is {REAL} tokens. "
            f"However, your request has {n} input tokens.",
        }
    ),
    "vLLM, no room": lambda n: refuses(400, f"max_tokens must be at least 1, got {REAL - n}."),
    "Ollama, 500": lambda n: body({"error": "no user query found in messages"}, 500),
    "Ollama, native": lambda n: body({"error": "the input length exceeds the context length"}),
    "Ollama, quoting": lambda n: body({"error": json.dumps(llama_cpp(n))}),
    "Ollama, silent": lambda n: stream(delta(content="What task?"), usage(REAL // 2 + 2, 5)),
    "LM Studio": lambda n: body(
        {"error": f"Trying to keep the first {n} tokens when it overflows."}
    ),
    "LM Studio, event": lambda n: Response(
        ['event: error\ndata: {"error": {"message": "Context size has been exceeded."}}\n\n']
    ),
    "LM Studio, no deltas": lambda n: Response([]),
    "LM Studio, length": lambda n: stream(delta(content="So"), usage(REAL - 3, 3), finish="length"),
    "OpenAI": lambda n: refuses(400, "Your input is too long.", code="context_length_exceeded"),
    "Anthropic": lambda n: refuses(400, f"prompt is too long: {n} tokens > {REAL} maximum"),
    "Anthropic, 413": lambda n: refuses(413, "Too big.", type="request_too_large"),
    "Gemini": lambda n: body(
        [
            {
                "error": {
                    "message": f"The input token count ({n}) exceeds the maximum number of "
                    f"tokens allowed ({REAL})."
                }
            }
        ]
    ),
}


def tokens(request):
    return len(json.dumps([request.body["tools"], request.messages])) // 4


def serve(rig, refuse, steps, talk=0):
    """Serve `steps` reads and then an answer. `refuse` may return a refusal for a request."""
    rig.put({f"f{n}": f"line {n} of the solver\n" * 150 for n in range(steps)})
    numbers, refused = count(), []

    def answer(request):
        if refusal := refuse(request):
            refused.append(request.body)
            return refusal
        if request.body.get("tool_choice") == "none":
            return stream(delta(content="## Goal\nRead."))
        step = calls("read", path=f"f{n}") if (n := next(numbers)) < steps else says("Read all.")
        return stream(delta(content="so " * talk), step.parts[0], usage(tokens(request), 10))

    return rig.serve(*[answer] * 500, target={"capabilities": {"contextWindow": 100_000}}), refused


@pytest.mark.parametrize("talk", [0, 600], ids=["results", "words"])
@pytest.mark.parametrize("server", REFUSALS)
async def test_an_overflow_shrinks_the_request_and_the_turn_goes_on(rig, server, talk):
    served, refused = serve(
        rig, lambda r: tokens(r) > REAL and REFUSALS[server](tokens(r)), 25, talk
    )
    outcome = await rig.run(text="THE GOAL")
    assert (outcome.status, outcome.text.removeprefix("so " * talk)) == ("completed", "Read all.")
    assert 1 <= len({json.dumps(each) for each in refused}) <= 3
    assert "THE GOAL" in served.last.messages[1]["content"]
    assert "window is now taken as" in rig.notices


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 100000 tokens. However, you requested {cap} output "
        "tokens and your prompt contains at least 99000 input tokens.",
        "'max_tokens' or 'max_completion_tokens' is too large: {cap}.",
    ],
)
async def test_an_output_cap_that_is_too_high_is_halved_and_nothing_is_evicted(rig, words):
    def refuse(request):
        cap = request.body["max_tokens"]
        return cap > 10_000 and refuses(400, words.format(cap=cap))

    served, _ = serve(rig, refuse, 2)
    assert (await rig.run()).text == "Read all."
    assert [r.body["max_tokens"] for r in served.requests] == [32_768, 16_384, 8_192, 8_192, 8_192]
    assert not rig.notices


async def test_a_summary_request_that_overflows_is_trimmed(rig):
    def refuse(request):
        most = 5_000 if request.body.get("tool_choice") == "none" else REAL
        return tokens(request) > most and body(llama_cpp(tokens(request)))

    serve(rig, refuse, 12, talk=1500)
    rig.configure(**json.loads(rig.settings_file.read_text()), **NO_FOLDING)
    assert (await rig.run()).status == "completed"
    assert {entry["summary"] for entry in rig.entries("compactionSummary")} == {"## Goal\nRead."}


async def test_a_task_that_cannot_fit_is_named_and_not_sent_for_ever(rig):
    served, _ = serve(rig, lambda r: tokens(r) > REAL and body(llama_cpp(tokens(r))), 1)
    outcome = await rig.run(text="word " * 10_000)
    assert "your messages 12,516" in outcome.reason
    assert len(served.requests) == 1
    assert (await rig.run(text="A shorter task.", resume=True)).text == "Read all."


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (429, "prompt is too long for your tokens per minute"),
        (413, "request too large: rate_limit_exceeded on tokens per minute"),
        (400, "the image is too large"),
    ],
)
def test_what_is_not_an_overflow(status, said):
    assert find_overflow(status, said, "") is None


async def test_a_servers_own_output_cap_is_not_the_end_of_the_window(rig):
    cut = stream(delta(content="One, "), usage(2_048, 2_048), finish="length")
    rig.serve(cut, says("two."))
    assert ((await rig.run()).text, rig.notices) == ("One, two.", "")


async def test_a_server_that_counts_only_uncached_tokens_is_not_taken_for_a_small_one(rig):
    rig.put({f"f{n}": f"line {n} of the solver\n" * 600 for n in range(6)})
    last = [0]

    def answer(request):
        step = len(request.results)
        reply = calls("read", path=f"f{step}") if step < 6 else says("Read all.")
        fresh, last[0] = tokens(request) - last[0] + 1, tokens(request)
        return stream(reply.parts[0], usage(fresh, 10))

    served = rig.serve(*[answer] * 20, target={"capabilities": {"contextWindow": 100_000}})
    assert ((await rig.run()).text, rig.notices) == ("Read all.", "")
    assert len(served.requests) == 8  # one was sent twice, to make sure


async def test_a_window_guessed_from_a_passing_fault_is_given_back(rig):
    faults = iter([Response([])] * 4)
    served, _ = serve(rig, lambda r: tokens(r) > REAL and next(faults, None), 50)
    assert (await rig.run()).text == "Read all."
    assert tokens(served.last) > 3 * REAL


@pytest.mark.parametrize("status", [400, 500])
async def test_a_refused_summary_request_does_not_end_the_turn(rig, status):
    def answer(request):
        if request.body.get("tool_choice"):
            return refuses(status, "tool_choice is not supported")
        if "Pause the task" in request.messages[-1]["content"]:
            return stream(delta(content="## Goal"))
        step = calls("read", path=f"gone{n}") if (n := next(numbers)) < 25 else says("Done.")
        return stream(delta(content="so " * 1300), step.parts[0])

    numbers = count()
    rig.serve(*[answer] * 200, target={"capabilities": {"contextWindow": 20_000}}, **NO_FOLDING)
    assert (await rig.run()).status == "completed"
    assert {entry["summary"] for entry in rig.entries("compactionSummary")} == {"## Goal"}


@pytest.mark.parametrize("trouble", [refuses(502, "Down"), refuses(401, "No"), Response([])])
async def test_a_server_in_trouble_costs_no_history(rig, trouble):
    roomy = {"capabilities": {"contextWindow": 100_000}}
    rig.serve(*[stream(delta(content="so " * 12_000))] * 4, target=roomy)
    for turn in range(4):
        await rig.run(resume=bool(turn))
    rig.serve(*[trouble] * 200)
    assert (await rig.run(resume=True, window=32_000)).status == "failed"
    assert not rig.entries("compactionSummary")


async def test_a_task_that_cannot_fit_costs_no_history(rig):
    def answer(request):
        too_large = tokens(request) > REAL
        return (
            body(llama_cpp(tokens(request))) if too_large else stream(delta(content="so " * 3000))
        )

    rig.serve(*[answer] * 9, target={"capabilities": {"contextWindow": REAL}})
    await rig.run()
    assert (await rig.run(text="word " * 10_000, resume=True)).status == "failed"
    assert not rig.entries("compactionSummary")


async def test_a_tiny_prompt_count_is_no_sign_of_a_cut(rig):
    rig.serve(stream(delta(content="Long."), usage(1, 2_100)))
    assert ((await rig.run()).text, rig.notices) == ("Long.", "")


@pytest.mark.parametrize(
    ("said", "figures"),
    [
        ("the prompt does not fit in context length", (None, None, False)),
        ("tokens to keep is greater than the context length (n_ctx: 4096)", (4096, None, False)),
        ("input and max_tokens exceed context limit: 7000 + 2000 > 8192", (8192, 7000, True)),
        (
            "maximum context length is 8192 tokens. you requested 9500 tokens "
            "(9000 in the messages, 500 in the completion)",
            (8192, 9000, False),
        ),
    ],
)
def test_the_figures_in_other_wordings(said, figures):
    overflow = find_overflow(400, said, "")
    assert (overflow.window, overflow.tokens, overflow.output_too_large) == figures


OPENROUTER = (
    "This endpoint's maximum context length is 131072 tokens. However, you requested about "
    "{} tokens ({} of text input, 1000 of image input, 8000 of tool input, 32000 in the output)."
)


@pytest.mark.parametrize(
    ("said", "read"),
    [
        (
            "The input (61709 tokens) is longer than the model's context length (40960 tokens).",
            (40_960, 61_709, False),
        ),
        (
            "Requested token count exceeds the model's maximum context length of 202752 tokens. "
            "You requested a total of 202941 tokens: 170941 tokens from the input messages and "
            "32000 tokens for the completion.",
            (202_752, 170_941, True),
        ),
        (
            "Input length (160062 tokens) exceeds the maximum allowed length (59862 tokens).",
            (59_862, 160_062, False),
        ),
        (
            "You passed 147421 input tokens and requested 16384 output tokens. However, the "
            "model's context length is only 163804 tokens, resulting in a maximum input length "
            "of 147420 tokens.",
            (163_804, None, True),
        ),
        (OPENROUTER.format(141_000, 100_000), (131_072, 109_000, True)),
        (OPENROUTER.format(166_000, 125_000), (131_072, 134_000, False)),
    ],
)
def test_the_window_the_input_and_whether_less_output_would_help(said, read):
    # An error inside a stream is already parsed, and its repr may escape an apostrophe.
    for whole in (json.dumps({"message": said}), str({"message": f'"{said}"', "detail": said})):
        error = find_overflow(400, whole.lower(), "")
        assert (error.window, error.tokens, error.output_too_large) == read


async def test_a_lowered_output_cap_comes_back_once_room_is_made(rig):
    def refuse(request):
        cap = request.body["max_tokens"]
        return tokens(request) + cap > 40_000 and refuses(
            400,
            f"This model's maximum context length is 100000 tokens. However, you requested {cap} "
            f"output tokens and your prompt contains at least {100_001 - cap} input tokens.",
        )

    served, _ = serve(rig, refuse, 6, talk=1500)
    async with rig.open() as session:
        await session.run("Read.")
        assert served.last.body["max_tokens"] == 16_384
        await session.compact()
        asked = len(served.requests)
        await session.run("Go on.")
    assert served.requests[asked].body["max_tokens"] == 32_768
