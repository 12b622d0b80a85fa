"""The view, and saved prompts."""

import pytest

import evalkit as ek
from tests.support import quiz

MARKUP = "<img src=x onerror=alert(1)>"


def test_promotion_adds_a_version_that_a_run_loads_by_name(ws):
    found = quiz.optimize(ws)
    found.promote()
    found.promote()

    reopened = ek.open(ws.path)
    assert reopened.prompts["quiz"] == found.best == reopened.optimizations["quiz"].best
    assert reopened.prompts.versions("quiz")["verdict"].fillna("").tolist() == ["", "better"]
    build = reopened.execution(evaluators=[ek.ExactMatch()])
    results = build.run(quiz.cases(8), target=quiz.answer, prompts=[reopened.prompts["quiz"]])
    assert results.df()["exact_match"].all()

    ws.prompts.save(ws.prompts.version("quiz", 1))
    assert ws.prompts["quiz"] == quiz.BASELINE and len(ws.prompts.versions("quiz")) == 3
    with pytest.raises(ek.NotFoundError, match="no version 0"):
        ws.prompts.version("quiz", 0)
    with pytest.raises(ek.NotFoundError, match="Did you mean 'quiz'"):
        ws.prompts["quizz"]


def test_the_view_shows_the_verdict_the_diff_and_the_search_with_markup_as_text(ws):
    def proposer(prompt, failures):
        return prompt.replace(system=f"Answer. bees {MARKUP}"), MARKUP

    sets = {"train": quiz.cases(60), "test": quiz.cases(60, 100)}
    found = quiz.optimize(ws, MARKUP, proposer=proposer, **sets)

    page = found._repr_html_()
    assert "The winner is better than the baseline: +25.0 pts" in page
    assert '<span class="ek-good"> bees &lt;img' in page
    assert found.diff().endswith(f"-Answer.\n+Answer. bees {MARKUP}")
    chart = found.plot()
    assert "<img" not in page + ws.optimizations._repr_html_() + str(chart.to_dict())
    tested = {trace.name: trace.y for trace in chart.data if "test" in trace.name}
    assert tested == {"baseline, on the test": (0.25,), "winner, on the test": (0.5,)}
    assert chart.data[1].x[-1] == found.runs


def test_optimizations_and_prompts_survive_a_merge(ws, tmp_path):
    found = quiz.optimize(ws)
    found.promote()

    other = ek.open(tmp_path / "other")
    other.merge(ws.path)

    assert (other.optimizations["quiz"].gain, other.prompts["quiz"]) == (found.gain, found.best)
