import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Write text, bytes, a JSON document, or a list of JSON lines to a file."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and ".jsonl" in name:
            content = "".join(json.dumps(line) + "\n" for line in content)
        elif not isinstance(content, str | bytes):
            content = json.dumps(content, indent=1)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def values(ws):
    """The rows of a query over the workspace as tuples, with None for what is missing."""
    return lambda sql: [tuple(row.values()) for row in ws._store.sql(sql).to_pylist()]
