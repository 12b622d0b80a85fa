"""Generated logs and results for the benchmarks, the same on every run."""

from pathlib import Path

import duckdb

import evalkit as ek

MODELS = ["gpt-5", "gpt-5-mini", "llama-70b", "llama-8b", "claude-sonnet", "gemini-flash"]
PROVIDERS = ["openai", "openai", "groq", "groq", "anthropic", "google"]
METRICS = ["correct", "brief", "polite", "grade", "overlap"]
_WORDS = """the order my refund is late and I would like to know when it will arrive please can you
help with account password reset card payment was declined twice delivery address change invoice
thank for waiting we have sent an email that explains how return item within thirty days"""


def _connect() -> duckdb.DuckDBPyConnection:
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "memory_limit": "2GB"})
    db.execute("set enable_progress_bar = false; set TimeZone = 'UTC'")
    words = _WORDS.split()
    db.execute(f"""
        create macro pick(i, salt, n) as (hash(hash(i, salt)) % n)::int;
        create macro chance(i, salt) as pick(i, salt, 1000000) / 1e6;
        set variable phrases = (
            select list(array_to_string(
                [{words}[1 + pick(i * 8 + j, 'word', {len(words)})] for j in range(7)], ' '
            ) order by i) from range(5000) as t(i)
        );
        create macro phrase(i, salt) as getvariable('phrases')[1 + pick(i, salt, 5000)]""")
    return db


def write_logs(path: Path, count: int, start: int = 0, sessions: bool = False) -> Path:
    """A Parquet file of logs with about 230 characters of text. A tenth have feedback.

    With `sessions`, they are in conversations of six calls on average, some hundred at a time.
    """
    session = "md5((i // 600 * 100 + pick(i, 'session', 100))::text) as session_id," * sessions
    _connect().execute(f"""copy (select
        md5(i::text) as id, {session}
        timestamptz '2026-03-01' + to_milliseconds(i * 250) as created_at,
        {PROVIDERS}[1 + pick(i, 'model', 6)] as provider,
        {MODELS}[1 + pick(i, 'model', 6)] as model,
        if(chance(i, 'status') < 0.02, 429, 200) as status_code,
        round(300 * exp(3 * chance(i, 'time'))) as duration_ms,
        20 + pick(i, 'in', 2000) as tokens_in,
        5 + pick(i, 'out', 500) as tokens_out,
        (tokens_in + 4 * tokens_out) * 2.5e-7 as cost,
        concat_ws(' ', phrase(i, 1), phrase(i, 2), pick(i, 'order', 1000000)) as input,
        concat_ws('. ', phrase(i, 3), phrase(i, 4), phrase(i, 5), phrase(i, 6)) as output,
        json_object('app', ['support', 'search', 'billing'][1 + pick(i, 'app', 3)],
            'user', pick(i, 'user', 50000)) as metadata,
        case pick(i, 'thumb', 40) when 0 then -1 when 1 then 1 when 2 then 1 when 3 then 1 end
            as feedback
        from range({start}, {start + count}) as t(i)
    ) to '{path}' (compression zstd, compression_level 1)""")
    return path


def write_results(path: Path, count: int) -> Path:
    """A Parquet file of two prompts' results on the same cases, with five metrics."""
    _connect().execute(f"""copy (select
        'case-' || (i // 2) as scenario,
        ['terse', 'chatty'][1 + i % 2] as prompt,
        phrase(i // 2, 1) || ' ' || (i // 2) as input,
        phrase(i, 2) as output,
        chance(i, 'a') < 0.7 + 0.01 * (i % 2) as correct,
        chance(i, 'b') < 0.5 as brief,
        chance(i, 'c') < 0.9 as polite,
        1 + pick(i, 'd', 5) as grade,
        chance(i, 'e') as overlap
        from range({count}) as t(i)
    ) to '{path}' (compression zstd, compression_level 1)""")
    return path


def import_results(ws: ek.Workspace, path: Path) -> None:
    """Import what `write_results` wrote."""
    scales = {"grade": {"scale": (1, 5)}, "overlap": {"scale": (0, 1)}}
    ws.import_results(path, metrics={name: scales.get(name, {}) for name in METRICS})
