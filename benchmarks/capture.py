"""What capture adds to a call, what a step costs, and how soon one trace opens among many.

    python benchmarks/capture.py [--steps 1000000]

It needs the `ci` extra. CPU is that of the whole process, so it includes turning the buffer into
Parquet, and the instrumentor's exporter, which writes its spans to a file.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from openai import OpenAI
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from runner import server
from timing import best_of, verdict

import evalkit as ek
from evalkit.store.staging import staging

ROUNDS, CALLS, STEPS = 7, 300, 5000
QUESTION = [{"role": "user", "content": "Where is my order? " * 20 + "7"}]


@contextlib.contextmanager
def captured(folder):
    ws = ek.open(folder / "calls")
    with ws.capture():
        yield
    ws.flush()


@contextlib.contextmanager
def instrumented(folder):
    with (folder / "spans.json").open("w") as file:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(out=file)))
        OpenAIInstrumentor().instrument(tracer_provider=provider)
        yield
        OpenAIInstrumentor().uninstrument()
        provider.shutdown()


def cpu_ms(block, work, count):
    with block:
        work()
        started = time.process_time()
        for _ in range(count):
            work()
    return (time.process_time() - started) / count * 1000


def calls(folder):
    ways = {"bare SDK": contextlib.nullcontext, "capture": captured, "OpenInference": instrumented}
    with server() as url:
        create = OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create

        def call():
            create(model="gpt-4o-mini", messages=QUESTION)

        rounds = [
            [cpu_ms(way(folder), call, CALLS) for way in ways.values()] for _ in range(ROUNDS)
        ]
    bare, ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"CPU for a call: {bare:.2f} ms with the bare SDK")
    print(f"  capture adds {ours - bare:.2f} ms: {verdict(ours - bare, 0.5)}")
    print(f"  OpenInference adds {theirs - bare:.2f} ms: {(theirs - bare) / (ours - bare):.1f}x")


def steps(folder):
    @ek.step(kind="tool")
    def lookup(order_id, verbose=False):
        return {"status": "shipped", "order": order_id}

    each = min(cpu_ms(captured(folder), lambda: lookup("A-1042"), STEPS) for _ in range(ROUNDS))
    print(f"CPU for a step: {each:.3f} ms: {verdict(each, 0.1)}")


def one_trace(folder, count):
    ws = ek.open(folder / "traces")
    with staging(ws._store) as stage:
        generated = f"""select md5(i::text) as id, md5((i // 10)::text) as event_id,
            if(i % 10 = 0, null, md5((i - i % 10)::text)) as parent_id, 'tool' as kind,
            'step-' || i % 10 as name, to_timestamp(1.8e9 + i) as created_at, 5.0 as duration_ms,
            repeat(md5(i::text), 8) as input, repeat(md5((-i)::text), 8) as output
            from range({count}) as t(i)"""
        stage.write("steps", generated)
        stage.publish()
    [[trace]] = ws.sql(f"select md5(({count} // 20)::text)").values
    [seconds] = best_of(lambda: ws.steps.where(event_id=trace).df())
    print(f"One trace among {count:,} generated steps: {seconds:.2f} s: {verdict(seconds, 0.3)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        calls(Path(scratch))
        steps(Path(scratch))
        one_trace(Path(scratch), parser.parse_args().steps)
