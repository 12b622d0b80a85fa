from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import evalkit as ek
from evalkit.display.charts import theme
from evalkit.display.charts.distributions import histogram_of
from tests.support.results import ERROR, add_logs, add_results, on_scale

START = datetime(2026, 3, 2, tzinfo=UTC)


def passing(count, of=20):
    return [case < count for case in range(of)]


def traces(figure, kind):
    return [trace for trace in figure.data if trace.type == kind]


def named(figure, name):
    return next(trace for trace in figure.data if trace.name == name)


def test_scores_are_means_with_wilson_intervals(ws):
    add_results(ws, passing(15), model="a")
    add_results(ws, [*passing(4, 18), ERROR, ERROR], model="b")
    figure = ws.results.plot.scores()

    assert isinstance(figure, go.Figure)
    for name, passes, n in [("a", 15, 20), ("b", 4, 18)]:
        bar, wilson = named(figure, name), binomtest(passes, n).proportion_ci(method="wilson")
        assert bar.x[0] == pytest.approx(passes / n)
        assert bar.x[0] - bar.error_x.arrayminus[0] == pytest.approx(wilson.low)
        assert bar.x[0] + bar.error_x.array[0] == pytest.approx(wilson.high)
    assert [text.strip() for text in figure.data[-1].text] == ["75.0%", "22.2% (2 errors)"]
    assert figure.layout.xaxis.title.text == "mean (%)"


def test_a_variant_with_only_errors_has_no_bar_but_says_why(ws):
    add_results(ws, passing(1, 2), model="a")
    add_results(ws, [ERROR, ERROR], model="b")
    figure = ws.results.plot.scores()
    assert named(figure, "b").x == (None,)
    assert "2 errors" in figure.data[-1].text[1]


def test_labels_and_judges_get_panels_of_their_own(ws):
    add_results(ws, {"tone": ["warm", "cold"]}, model="a", metadata={"label": "x"})
    for judge in ("old", "new"):
        add_results(ws, [3, 4], model=judge, definition=on_scale(1, 5, evaluator=judge))
    figure = ws.results.plot.scores(by="label")
    assert {note.text for note in figure.layout.annotations} == {
        f"<b>{name}</b>  " for name in ("tone: warm", "tone: cold", "score by old", "score by new")
    }


def test_differences_show_the_verdict_in_words_and_colour(ws):
    for prompt, count in [("base", 30), ("up", 55), ("down", 5), ("same", 31)]:
        add_results(ws, passing(count, 60), prompt=prompt)
    figure = ws.results.compare(baseline="base").plot()

    assert {
        bar.name: (round(bar.x[0] * 60), bar.marker.color) for bar in traces(figure, "bar")
    } == {
        "up": (25, theme.GOOD),
        "down": (-25, theme.BAD),
        "same": (1, theme.NEUTRAL),
    }
    assert "−41.7 pts <b>worse</b>" in [text.strip() for text in figure.data[-1].text]
    # By their text: the last bits of a sum depend on the order in which threads finish.
    assert ws.results.plot.differences(baseline="base").data[-1].text == figure.data[-1].text


def test_the_grid_is_darkest_where_best_even_when_lower_is_better(ws):
    for model, prompt, cost in [("a", "p", 1.0), ("a", "q", 2.0), ("b", "p", 3.0)]:
        add_results(ws, passing(int(5 * cost)), model=model, prompt=prompt, cost=cost)
    score, cost = (ws.results.plot.grid(metric).data[0] for metric in (None, "cost"))

    assert score.z[0][0] < score.z[0][1] < score.z[1][0]
    assert cost.z[0][0] > cost.z[0][1] > cost.z[1][0]
    assert score.z[1][1] is None
    assert list(score.customdata[1][0]) == ["b", "p", "score"]


def test_a_trend_runs_in_time_order_not_by_name(ws):
    for day, (name, count) in enumerate([("build-9", 5), ("build-10", 10), ("alpha", 15)]):
        add_results(ws, passing(count), execution=name, created_at=START + timedelta(days=day))
    figure = ws.results.plot.trend()
    assert figure.layout.xaxis.ticktext == ("build-9", "build-10", "alpha")
    assert figure.data[0].y == (0.25, 0.5, 0.75)
    assert len(ws.history.plot.trend().data[0].y) == 3


def test_executions_imported_without_times_keep_the_order_of_their_file(ws):
    table = pd.DataFrame({"execution": ["v9", "v10", "final"], "scenario": "a", "ok": True})
    ws.import_results(table, metrics=["ok"])
    assert ws.results.plot.trend().layout.xaxis.ticktext == ("v9", "v10", "final")


def test_latency_leaves_out_calls_that_failed_fast(ws):
    times = np.random.default_rng(0).lognormal(6, 1.2, 500)
    add_logs(ws, [{"duration_ms": time} for time in times], model="m")
    add_logs(ws, [{"duration_ms": 1}] * 900, model="m", success=False)
    figure = ws.logs.plot.latency()

    drawn = [named(figure, name).x[0] for name in ("p50", "p95", "p99")]
    assert drawn == pytest.approx(np.percentile(times, [50, 95, 99]))
    assert figure.data[-1].text[-2:] == ("500", "<b>900</b>")
    assert named(ws.logs.plot.latency(include_errors=True), "p50").x == (1,)


@pytest.mark.parametrize(
    "values",
    [
        [7.5],
        [0.0, 0.0],
        [1, 2, 2, 5],
        [0, 3.3, 40.1, 41.7, 90_000.2],
        [-3.5, 0.1, 9.2],
        [3, 410, 977],
    ],
)
def test_a_histogram_holds_every_value_in_its_bin(ws, values):
    add_results(ws, values)
    found = histogram_of(ws.results._rows, "score")
    inside = np.clip(values, found.edges[0], None) if found.logarithmic else values
    assert found.groups["counts"][0] == np.histogram(inside, found.edges)[0].tolist()
    assert sum(found.groups["counts"][0]) == len(values)


def test_traffic_cost_and_errors_over_time(ws):
    def at(minutes, **more):
        return {"created_at": START + timedelta(minutes=minutes), **more}

    add_logs(ws, [at(0, cost=1), at(59, cost=2, success=False), at(60), at(130, cost=4)], model="m")
    plot = ws.logs.plot

    assert plot.traffic(every="1h").data[0].y == (2, 1, 1)
    assert plot.errors(every="1h").data[0].y == (0.5, 0, 0)
    cost = plot.cost(every=timedelta(hours=1))
    assert cost.data[0].y == (3, None, 4)
    assert cost.layout.title.text == "Cost per hour"
    assert "7.00 in all, leaving out 1 call of unknown cost" in cost.layout.title.subtitle.text


def test_many_series_fold_into_one_and_no_call_is_lost(ws):
    add_logs(ws, [{"metadata": {"user": n}} for n in range(30) for _ in range(n + 1)])
    figure = ws.logs.plot.traffic(by="user")
    assert [trace.name for trace in figure.data] == [*map(str, range(24, 30)), "all others"]
    assert sum(sum(trace.y) for trace in figure.data) == 465


def test_the_frontier_passes_over_a_beaten_variant(ws):
    for model, count, cost in [("cheap", 8, 1.0), ("beaten", 6, 2.0), ("best", 18, 3.0)]:
        add_results(ws, passing(count), model=model, cost=cost)
    add_results(ws, passing(1), model="unpriced")
    figure = ws.results.plot.frontier()

    assert (named(figure, "frontier").x, named(figure, "frontier").y) == ((1, 3), (0.4, 0.9))
    assert named(figure, "beaten").marker.symbol.endswith("-open")
    assert "No data for 1 variant" in figure.layout.title.subtitle.text


def test_slices_found_and_asked_for(ws):
    add_results(ws, passing(45, 60), each=lambda case: {"metadata": {"topic": "cba"[case // 20]}})
    found, asked = ws.results.plot.slices(), ws.results.plot.slices(by="topic")
    assert found.layout.yaxis.ticktext[0] == "topic = a"
    assert (named(found, "the slice").x[0], named(found, "the rest").x[0]) == (0.25, 1)
    assert asked.data[0].x == (0.25, 1, 1)


def test_confusion_is_shaded_by_the_share_of_each_row(ws):
    add_results(
        ws, ["no", "no", "no", "yes", "yes"], each=lambda n: {"expected": "yes" if n > 3 else "no"}
    )
    cells, counts = ws.results.plot.confusion().data
    assert cells.z == ([0.75, 0.25], [0, 1])
    assert ">3</b>" in counts.text[0]


@pytest.mark.parametrize(
    "chart",
    [
        "scores",
        "differences",
        "grid",
        "trend",
        "latency",
        "traffic",
        "cost",
        "errors",
        "frontier",
        "slices",
    ],
)
def test_a_chart_of_nothing_says_what_to_do(ws, chart):
    figure = getattr(ws.results.plot, chart)()
    assert not figure.data
    assert figure.layout.annotations[0].text


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda plot: plot.scores(by="modle"), "Did you mean 'model'"),
        (lambda plot: plot.distribution("duration"), "Did you mean 'duration_ms'"),
        (lambda plot: plot.traffic(every="often"), "such as"),
        (lambda plot: plot.traffic(every=5), "such as"),
        (lambda plot: plot.traffic(every="1s"), "86,400 bars"),
        (lambda plot: plot.trend(), "Logs have no executions"),
        (lambda plot: plot.frontier(x="tokens"), "duration_ms"),
    ],
)
def test_mistakes_are_explained(ws, draw, message):
    add_logs(ws, [{"created_at": START}, {"created_at": START + timedelta(days=1)}])
    with pytest.raises(ek.EvalkitError, match=message):
        draw(ws.logs.plot)


def test_a_variant_keeps_its_colour_across_filters_and_charts(ws):
    for model in ("kept-1", "kept-2", "kept-3"):
        add_results(ws, passing(1, 2), model=model, cost=1.0, duration_ms=5)
    colours = {bar.name: bar.marker.color for bar in traces(ws.results.plot.scores(), "bar")}
    fewer = ws.results.where(model=["kept-2", "kept-3"]).plot

    assert len(set(colours.values())) == 3
    alone = ws.results.where(model="kept-3").plot
    for figure in (fewer.scores(), fewer.traffic(), fewer.frontier(), alone.scores()):
        assert named(figure, "kept-3").marker.color == colours["kept-3"]


def test_long_names_lose_what_they_share_and_keep_what_differs():
    names = [f"accounts/fireworks/models/llama-v3-{size}-instruct-turbo" for size in ("8b", "70b")]
    assert theme.labels(names) == ["…v3-8b-…turbo", "…v3-70b-…turbo"]


def test_names_keep_what_tells_them_apart_wherever_it_stands():
    days = [f"nightly-2026-03-0{day}-main-branch" for day in (1, 2, 3)]
    assert [text[:6] for text in theme.labels(days, 18)] == ["…03-01", "…03-02", "…03-03"]
    sizes = ("3.1-70B", "3.1-8B", "3.3-70B")
    names = [f"meta-llama/Llama-{size}-Instruct / chain-of-thought-json" for size in sizes]
    assert all(size in text for size, text in zip(sizes, theme.labels(names), strict=True))
    buried = theme.labels([f"{'x' * 200}{middle}{'y' * 200}" for middle in ("SMALL", "LARGE")])
    assert ["SMALL" in buried[0].replace("<br>", ""), "SMALL" in buried[1]] == [True, False]


def test_of_two_factors_one_has_a_colour_and_the_other_a_shape(ws):
    for n, model in enumerate("abcdefgh"):
        for prompt in ("plain", "json"):
            add_results(ws, passing(n), model=model, prompt=prompt, cost=n + 1.0)
    figure = ws.results.plot.frontier()
    marks = {t.customdata[0][0]: t.marker for t in figure.data if t.customdata}
    assert len({marks[f"{model} / json"].color for model in "abcdefgh"}) == 8
    assert marks["a / json"].color == marks["a / plain"].color
    shapes = {(name[4:], mark.symbol.removesuffix("-open")) for name, mark in marks.items()}
    assert len(shapes) == len(dict(map(reversed, shapes))) == 2
    legend = [trace.name for trace in figure.data if trace.showlegend is not False]
    assert legend == ["frontier", "json", "plain", *"abcdefgh"]


@pytest.mark.slow
def test_a_night_that_crashed_on_its_hard_cases_is_never_drawn_as_the_best(ws):
    for day, scores in enumerate([passing(18), [True] * 15 + [ERROR] * 5]):
        when = {"created_at": START + timedelta(days=day), "cost": 1.0, "duration_ms": 1}
        add_results(ws, scores, execution=f"n{day}", model="m", prompt=f"p{day}", **when)
    plot = ws.results.plot
    trend = plot.trend(by=[])
    assert trend.data[0].y == (0.9, 0.75)
    assert (
        named(trend, "has errors").text
        == named(plot.frontier(), "has errors").text
        == ("5 errors",)
    )
    assert named(plot.scores(), "with errors as failures").x == (None, 0.75)
    shades = [shade for row in plot.grid().data[0].z for shade in row if shade is not None]
    assert shades[0] > shades[1]
    for figure in (plot.differences(), plot.traffic(), plot.cost(), plot.latency(), plot.grid()):
        assert "5 errors" in figure.to_json()


def test_a_label_that_changes_with_every_execution_does_not_break_the_line(ws):
    for night in range(70):
        add_results(ws, [True], execution=f"night-{night}", target=f"build-{night}")
    figure = ws.results.plot.trend()
    assert [len(trace.y) for trace in figure.data] == [70]
    assert figure.layout.xaxis.ticktext[-1] == "night-69"


def test_thirty_variants_all_look_different():
    styles = theme.strokes({f"thirty-{n}": [str(n)] for n in range(30)})[0].values()
    assert len({(s["line"]["color"], s["line"]["dash"]) for s in styles}) == 30


@given(st.lists(st.text("ab <&$-", min_size=1, max_size=200), min_size=1, max_size=5, unique=True))
def test_labels_are_short_distinct_and_free_of_markup(names):
    texts = theme.labels(names)
    assert len(set(texts)) == len(names)
    for text in texts:
        assert text.count("<br>") <= 4
        assert not set(text.replace("<br>", "")) & set("<$")


@pytest.mark.parametrize(("colour", "least"), [(theme.INK, 4), *((c, 2.2) for c in theme.PALETTE)])
def test_colours_stand_out_on_light_and_dark_pages(colour, least):
    def luminance(code):  # As WCAG 2 defines it.
        channels = np.array(list(bytes.fromhex(code[1:]))) / 255
        linear = np.where(
            channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4
        )
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    assert luminance("#ffffff") / luminance(colour) > least
    assert luminance(colour) / luminance("#111111") > least


def test_no_way_of_showing_a_figure_offers_the_cloud(monkeypatch):
    import plotly.io

    figure, shown = theme.empty("A", "B"), []
    monkeypatch.setattr(plotly.io.renderers, "default", "plotly_mimetype")
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.append(bundle))
    figure.show(config={"scrollZoom": True})
    figure._ipython_display_()
    shown.append(figure._repr_mimebundle_())

    configs = [bundle["application/vnd.plotly.v1+json"]["config"] for bundle in shown]
    assert [config["showSendToCloud"] for config in configs] == [False] * 3
    assert configs[0]["scrollZoom"]
    assert '"showSendToCloud": false' in figure.to_html(include_plotlyjs=False)


def test_stray_answers_share_a_column_of_the_confusion_matrix(ws):
    said = ["no", "yes", "Yes", "Yes", "Yes", "Maybe", "Maybe", *map(str, range(40)), ERROR]
    add_results(ws, said, each=lambda n: {"expected": "yes" if n else "no"})
    figure = ws.results.plot.confusion()
    assert figure.layout.xaxis.ticktext == ("no", "yes", "Yes", "Maybe", "(other)", "(error)")
    assert figure.data[0].z[1] == pytest.approx(np.array([0, 1, 3, 2, 40, 1]) / 47)


def test_a_difference_of_rates_has_ticks_in_points(ws):
    add_results(ws, passing(50, 100), prompt="old")
    add_results(ws, passing(60, 100), prompt="new")
    axis = ws.results.compare().plot().layout.xaxis
    assert dict(zip(axis.ticktext, axis.tickvals, strict=True))["+10"] == pytest.approx(0.1)


def test_the_frontier_says_that_it_counts_errors_as_failures(ws):
    add_results(ws, [True, ERROR], model="m", cost=1.0)
    figure = ws.results.plot.frontier()
    assert named(figure, "m").y == (0.5,)
    assert "Errors count as failures" in figure.layout.title.subtitle.text
    ws.label(ws.results.where(error=None).df()["id"][0], "human_ok", True)
    assert "Errors count" not in ws.results.plot.frontier("human_ok").layout.title.subtitle.text


def test_a_score_is_no_percentage_though_a_later_judge_gave_pass_or_fail(ws):
    add_results(ws, [4, 5], model="a", definition=on_scale(1, 5, evaluator="first"))
    add_results(ws, [True, True], model="b", definition={"evaluator": "second"})
    assert traces(ws.results.plot.scores(), "scatter")[0].text[0].strip() == "4.5"
