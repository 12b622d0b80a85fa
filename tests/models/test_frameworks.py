"""Unchanged tool-calling agents, with only `ws.capture()` added."""

import json

import pytest

import evalkit as ek
from tests.support.calls import says
from tests.support.openai_server import Answer
from tests.support.running import rows

pytestmark = [pytest.mark.framework, pytest.mark.filterwarnings("ignore:Items? .*ReadOnly")]
CITIES = ["Oslo", "Lima", "Rome", "Kyiv"]
CASES = [
    {
        "scenario": city,
        "input": f"Rain in {city}?",
        "expected": "Yes.",
        "expected_tool_calls": [{"name": "sky", "arguments": {"city": city}}],
    }
    for city in CITIES
]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "LITELLM_LOCAL_MODEL_COST_MAP"):
        monkeypatch.setenv(name, "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def sky(city: str) -> str:
    """The weather in a city."""
    return "It pours."


def script(request):
    said = json.dumps(request.body)
    if "It pours" in said:
        return Answer("Yes.", tokens_in=2000, tokens_out=100)
    [city] = (city for city in CITIES if city in said)
    return Answer(tool_calls=[("sky", {"city": city})], tokens_in=1000, tokens_out=200)


def openai_agents(server):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel("gpt-4o", server.async_client())
    agent = agents.Agent("a", model=model, tools=[agents.function_tool(sky)])

    async def app(input):
        return await agents.Runner.run(agent, input)

    return app


def pydantic_ai(server):
    module = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=server.url, api_key="k")
    agent = module.Agent(OpenAIChatModel("gpt-4o", provider=provider), tools=[sky])

    async def app(input):
        return await agent.run(input)

    return app


def langgraph(server):
    graphs = pytest.importorskip("langgraph.graph")
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import ToolNode, tools_condition

    options = {"base_url": server.url, "api_key": "k", "streaming": True, "stream_usage": True}
    model = ChatOpenAI(model="gpt-4o", **options).bind_tools([sky])
    graph = graphs.StateGraph(graphs.MessagesState)
    graph.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([sky]))
    graph.add_edge(graphs.START, "think").add_edge("tools", "think")
    agent = graph.add_conditional_edges("think", tools_condition).compile()
    return lambda input: agent.invoke({"messages": says(input)})


def anthropic_sdk(server):
    anthropic = pytest.importorskip("anthropic")
    messages = anthropic.Anthropic(base_url=server.root, api_key="k").beta.messages
    options = {"model": "claude-sonnet-4-5", "max_tokens": 200, "tools": [anthropic.beta_tool(sky)]}
    return lambda input: messages.tool_runner(messages=says(input), **options).until_done()


def google_genai(server, is_async=False):
    genai = pytest.importorskip("google.genai")
    client = genai.Client(api_key="k", http_options={"base_url": server.root})

    def app(input):
        chats = client.aio.chats if is_async else client.chats
        return chats.create(model="gemini-2.5-flash", config={"tools": [sky]}).send_message(input)

    return app


def google_genai_async(server):
    return google_genai(server, is_async=True)


def litellm(server):
    module = pytest.importorskip("litellm")
    options = {"model": "anthropic/claude-sonnet-4-5", "api_base": server.root, "api_key": "k"}
    tools = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]

    def ask(turns):
        return module.acompletion(messages=turns, tools=tools, max_tokens=200, **options)

    async def app(input):
        calling = (await ask(says(input))).choices[0].message
        result = {"role": "tool", "tool_call_id": calling.tool_calls[0].id, "content": sky("")}
        return await ask([*says(input), calling.model_dump(), result])

    return app


@pytest.mark.parametrize(
    ("build", "sent", "made"),  # Each model's list price, in dollars per million tokens.
    [
        (openai_agents, 2.5, 10),
        (pydantic_ai, 2.5, 10),
        (langgraph, 2.5, 10),
        (anthropic_sdk, 3, 15),
        (litellm, 3, 15),
        (google_genai, 0.3, 2.5),
        (google_genai_async, 0.3, 2.5),
    ],
)
def test_an_agent_is_scored_costed_budgeted_and_cached(ws, server, build, sent, made):
    server.script, app = script, build(server)
    cost = (3000 * sent + 300 * made) / 1e6
    execution = ws.execution("e", [ek.ExactMatch(), ek.ToolCalls()])
    with ws.capture():
        assert 0 < len(execution.run(CASES, target=app, budget_usd=2.5 * cost)) < 4
        assert ws.logs.df().cost.sum() <= 2.5 * cost
        execution.run(CASES, target=app)
        results = rows(execution.run(CASES, target=app))

    assert len(server.requests) == 8
    for result in results:
        assert (result["error"], result["exact_match"], result["tool_calls_match"]) == (None, 1, 1)
        assert (result["tokens_in"], result["tokens_out"]) == (3000, 300)
        assert result["cost"] == pytest.approx(cost)
        assert [turn["role"] for turn in result["messages"]] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
