"""The job of benchmarks/runner.py, written for each tool, and the server that they all call.

Each job asks one question per case, 32 at a time, scores by exact match, saves its results in the
current folder, and prints its score. Each runs in its own process, and perhaps its own environment.
"""

import asyncio
import json
import sys
from pathlib import Path

MODEL, CONCURRENCY = "gpt-4o-mini", 32
SCORE = 0.75  # The server gets every fourth case wrong.


def make_cases(count):
    filler = "Read the ticket below and reply with the number of the queue that should take it. "
    return [
        {"input": f"{filler * 2}This one is about order {n}", "expected": str(n)}
        for n in range(count)
    ]


def serve():
    from aiohttp import web

    calls = 0

    async def chat(request):
        nonlocal calls
        calls += 1
        number = int((await request.json())["messages"][-1]["content"].split()[-1])
        message = {"role": "assistant", "content": str(number) if number % 4 else "unsure"}
        return web.json_response(
            {
                "id": f"chatcmpl-{calls}",
                "object": "chat.completion",
                "created": 1767225600,
                "model": MODEL,
                "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 52, "completion_tokens": 2, "total_tokens": 54},
            }
        )

    async def count(request):
        return web.json_response(calls)

    async def main():
        app = web.Application()
        app.add_routes([web.post("/v1/chat/completions", chat), web.get("/calls", count)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.Event().wait()

    asyncio.run(main())


def evalkit(cases):
    import evalkit as ek

    execution = ek.open("evals").execution("benchmark", [ek.ExactMatch()])
    results = execution.run(cases, models=[MODEL], concurrency=CONCURRENCY)
    return results.summary()["mean"].item()


def bare(cases):
    from openai import AsyncOpenAI

    client, waiting, rows = AsyncOpenAI(), iter(cases), []

    async def work():
        for case in waiting:
            output = await ask(client, case["input"])
            rows.append({**case, "output": output, "passed": output == case["expected"]})

    async def main():
        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))

    asyncio.run(main())
    Path("results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return sum(row["passed"] for row in rows) / len(rows)


def pydantic_evals(cases):
    from openai import AsyncOpenAI
    from pydantic_evals import Case, Dataset
    from pydantic_evals.evaluators import EqualsExpected
    from pydantic_evals.reporting import EvaluationReportAdapter

    client = AsyncOpenAI()

    async def task(question):
        return await ask(client, question)

    dataset = Dataset(
        name="benchmark",
        cases=[Case(inputs=case["input"], expected_output=case["expected"]) for case in cases],
        evaluators=[EqualsExpected()],
    )
    report = dataset.evaluate_sync(task, max_concurrency=CONCURRENCY, progress=False)
    Path("report.json").write_bytes(EvaluationReportAdapter.dump_json(report))
    return report.averages().assertions


def inspect(cases):
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import match

    samples = [Sample(input=case["input"], target=case["expected"]) for case in cases]
    [log] = inspect_ai.eval(
        inspect_ai.Task(dataset=samples, scorer=match("exact")),
        model=f"openai/{MODEL}",
        model_args={"responses_api": False},
        max_connections=CONCURRENCY,
        display="none",
        ctl_server=False,
    )
    return log.results.scores[0].metrics["accuracy"].value


async def ask(client, question):
    messages = [{"role": "user", "content": question}]
    reply = await client.chat.completions.create(model=MODEL, messages=messages)
    return reply.choices[0].message.content


if __name__ == "__main__":
    name, *count = sys.argv[1:]
    if name == "serve":
        serve()
    jobs = {job.__name__: job for job in (evalkit, bare, pydantic_evals, inspect)}
    print(jobs[name](make_cases(int(*count))))
