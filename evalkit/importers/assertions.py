"""promptfoo's assertions, such as `icontains: bonjour`, which are checks and not answers."""

from evalkit.importers.tables.table import Cell
from evalkit.store.schema import JSON, TEXT
from evalkit.store.sql import literal

COLUMN = "__expected"
NOTE = (
    f"promptfoo's assertions are not answers, so they were kept as the field {COLUMN}, which an "
    "evaluator can ask for. To use built-in evaluators, put the answers in `expected`."
)

# No answer starts like these, whatever its column is called.
_DISTINCT = (
    r"icontains(-all|-any)?|contains-(all|any|json|sql|xml|html)|starts-with|llm-rubric|g-eval"
    r"|is-(json|sql|xml|html|refusal|valid-[a-z-]+)|model-graded-[a-z]+|answer-relevance|rouge-."
    r"|context-(faithfulness|recall|relevance)|not-(equals|contains|regex)"
)
_ORDINARY = (
    r"contains|equals|regex|similar|javascript|python|ruby|fn|eval|grade|file|webhook|factuality"
    r"|classifier|moderation|guardrails|cost|latency|levenshtein|perplexity|bleu|gleu|meteor|pi"
    r"|trajectory|[a-z]+(-[a-z0-9]+)+"
)
_THRESHOLD = r"(\([\d.]+\))?"
_ANYWHERE = (
    rf"^\s*(not-)?({_DISTINCT}){_THRESHOLD}(:|$)"
    rf'|^\[\s*\{{\s*"type":\s*"(not-)?({_DISTINCT}|contains|equals|regex|similar)"'
)
_IN_ITS_COLUMN = rf"{_ANYWHERE}|^\s*(not-)?({_ORDINARY}){_THRESHOLD}:|\{{\{{.*\}}\}}"
_EQUALS = r"^\s*equals:\s*"


def answer_and_assertion(column: str, cell: Cell) -> tuple[Cell, Cell]:
    """A column of expected answers as two: those that are literal, and the assertions."""
    text, is_promptfoos = cell.text, column == COLUMN
    literally = f"regexp_replace({text}, {literal(_EQUALS)}, '')" if is_promptfoos else text
    pattern = _IN_ITS_COLUMN if is_promptfoos else _ANYWHERE
    is_assertion = f"regexp_matches({literally}, {literal(pattern)})"
    answer = cell.sql
    if is_promptfoos and cell.type in (TEXT, JSON):
        unwrapped = literally if cell.type == TEXT else f"to_json({literally})"
        answer = f"if({literally} <> {text}, {unwrapped}, {cell.sql})"
    return (
        Cell(f"if({is_assertion}, NULL, {answer})", cell.type),
        Cell(f"if({is_assertion}, {cell.sql}, NULL)", cell.type),
    )
