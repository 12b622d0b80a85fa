"""The Topics view, and failure modes under Compare."""

import pytest

import evalkit as ek
from tests.support.browser import press, settled
from tests.support.embeddings import bag_of_words, require_local_model
from tests.support.explorer import Page, add_examples
from tests.support.results import add_logs

MARKUP = "<img src=x onerror=alert(1)>"


def add_questions(ws):
    add_logs(ws, [{"input": "I forgot my password", "feedback": 1}] * 6, cost=0.25)
    refunds = [{"input": f"I want a refund {MARKUP}", "feedback": n} for n in (-1, -1, 1, None)]
    add_logs(ws, refunds, cost=1.0)


def test_each_topic_has_its_size_failure_rate_and_cost(ws):
    add_questions(ws)
    page = Page(ws.explore("topics"))
    assert page.ask("listing")["topics"] == []
    ws.logs.topics(embed=bag_of_words)

    def lines(**changes):
        found = page.show(**changes).ask("listing")["topics"]
        return [[line[name]["text"] for name in ("share", "failing", "cost")] for line in found]

    assert lines() == [["60.0%", "0.0%", "$1.50"], ["40.0%", "50.0%", "$4.00"]]
    assert lines(metric="thumbs_up", sort="failing")[0] == ["40.0%", "66.7%", "$4.00"]
    assert page.ask("code").startswith("topics = ws.logs.topics()\nws.logs.summary(by='topic'")


@pytest.mark.browser
@pytest.mark.model
def test_find_topics_and_click_through_to_their_rows(ws, explore):
    require_local_model()
    add_questions(ws)
    root = press(explore("topics"), "Find topics")
    assert ws.logs.where(topic=ek.ne(None)).df()["topic"].nunique() == 2
    first = press(root, "Failing").locator("tbody tr").first
    assert MARKUP in first.inner_text()
    first.get_by_role("button").click()
    assert settled(root).locator("tbody tr").count() == 4


@pytest.mark.browser
def test_compare_groups_its_regressions_and_opens_them(ws, explore):
    add_examples(ws)
    root = explore('compare?by=["prompt"]&baseline="terse"')
    mode = press(root, "Find failure modes").locator(".ex-groups tbody tr")
    assert "The capital is Paris. 20 cases" in mode.text_content()
    mode.get_by_role("button").click()
    assert "of 20" in settled(root).locator(".ex-pager").inner_text()
