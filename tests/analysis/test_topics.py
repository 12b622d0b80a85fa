"""Topics: found without a count, saved, used as a label, and rid of deleted rows' words."""

import itertools
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import adjusted_mutual_info_score, silhouette_score

import evalkit as ek
from evalkit.stats.clustering import find_centres, normalized, silhouette
from tests.support.embeddings import bag_of_words, require_local_model
from tests.support.openai_server import OpenAIServer
from tests.support.results import add_logs, add_results

SUBJECTS = {
    "refund": "refund money return receipt reimburse faulty credit",
    "parcel": "parcel delivery courier tracking late shipping doorstep",
    "password": "password login locked reset username access email",
    "weather": "weather rain forecast sunny cloud wind storm",
}
USUAL = ("refund", "parcel", "password")


def question(subject, draw):
    first, *others = SUBJECTS[subject].split()
    return " ".join([first, *draw.sample(others, 3)])


def add(ws, subjects=USUAL, each=40, seed=0, wrap=str, **columns):
    draw = random.Random(seed)
    rows = [
        {"input": wrap(question(subject, draw)), "metadata": {"truth": subject}}
        for _ in range(each)
        for subject in subjects
    ]
    return add_logs(ws, rows, **columns)


def truths(rows):
    return {metadata["truth"] for metadata in rows.df()["metadata"]}


def topics(rows, **options):
    return rows.topics(embed=bag_of_words, **options)


def holding(ws, word):
    """The files of a workspace that have a word, once Parquet is unpacked."""

    def text(path):
        is_table = path.suffix == ".parquet"
        return pd.read_parquet(path).to_csv().encode() if is_table else path.read_bytes()

    ws.flush()
    files = (path for path in Path(ws.path).rglob("*") if path.is_file())
    return [path.name for path in files if word.encode() in text(path).lower()]


def test_planted_subjects_are_found_named_and_opened(ws):
    add(ws)
    add_logs(ws, [{"input": None}])
    found = topics(ws.logs)
    table = found.df()
    assert list(table) == ["topic", "n", "share", "low", "high", "examples"]
    assert {name.split(",")[0]: truths(found[name]) for name in found.names} == {
        subject: {subject} for subject in USUAL
    }
    wilson = binomtest(40, 120).proportion_ci(method="wilson")
    assert table.iloc[0, 1:5].tolist() == pytest.approx([40, 1 / 3, *wilson])
    assert set(table["examples"][0]) <= set(found[0].df()["input"])
    assert "3 topics in 120 rows" in repr(found)
    ws.check()


def test_only_the_users_own_words_are_read(ws):
    def wrap(text):
        return [
            {"role": "system", "content": SUBJECTS["weather"]},
            {"role": "user", "content": f"Answer kindly about storms. Question: {text}"},
            {"role": "assistant", "content": "Hello there"},
        ]

    add(ws, wrap=wrap)
    read = []
    ws.logs.topics(embed=lambda texts: read.extend(texts) or bag_of_words(texts))
    assert {word for text in read for word in text.split()} == {
        word for subject in USUAL for word in SUBJECTS[subject].split()
    }


@pytest.mark.slow
def test_the_topic_is_a_label_for_summary_compare_and_slices(ws):
    add(ws, USUAL[:1], feedback=-1)
    add(ws, USUAL[1:], feedback=1)
    [worst] = [name for name in topics(ws.logs).names if name.startswith("refund")]
    means = ws.logs.summary(by="topic", metrics="thumbs_up").set_index("topic")["mean"]
    assert means.to_dict() == {name: float(name != worst) for name in means.index}
    change = ws.logs.compare(by="topic", baseline=worst, metrics="thumbs_up")
    assert change.df()["verdict"].tolist() == ["better", "better"]
    slices = ws.logs.slices("thumbs_up")
    assert truths(slices[f"topic = {worst}"]) == {"refund"}


@pytest.mark.slow
def test_on_results_it_slices_regressions_and_is_no_classifiers_answer(ws):
    draw = random.Random(0)
    inputs = [question(USUAL[case % 3], draw) for case in range(60)]
    for prompt in ("old", "new"):
        passes = [prompt == "old" or case % 3 > 0 for case in range(60)]
        each = lambda case: {"input": inputs[case], "output": "yes", "expected": "yes"}  # noqa: E731
        add_results(ws, passes, each=each, prompt=prompt)
    found = topics(ws.results)
    # Twice the rows, but no more cases.
    assert found.df()["high"][0] - found.df()["low"][0] > 0.22
    change = ws.results.compare(by="prompt", baseline="old")
    assert change.metrics == ["score"]
    assert change.slices().names[0].startswith("topic = refund")
    assert list(ws.results.confusion().columns) == ["yes"]


@pytest.mark.slow
def test_later_rows_join_the_saved_topics_or_show_as_new(ws):
    first = add(ws)
    before = topics(ws.logs).names
    labels = ws.logs.df(["id", "topic"])
    add(ws, each=5, seed=1)
    add(ws, ["weather"], each=1)
    again = topics(ek.open(ws.path).logs)
    assert again.df()[["topic", "n"]].values.tolist() == [*([n, 45] for n in before), ["new", 1]]

    add(ws, ["weather"], each=9, seed=2)
    last = topics(ws.logs)
    assert last.names[:3] == before
    assert last.names[3].startswith("new: weather")
    assert last.df()[["n", "new"]].values.tolist()[2:] == [[45, False], [10, True]]
    assert ws.logs.where(id=first).df(["id", "topic"]).equals(labels)


@pytest.mark.slow
def test_other_settings_replace_the_topics_on_every_row(ws):
    add(ws, model="a")
    add(ws, model="b", each=4)
    topics(ws.logs)
    assert len(topics(ws.logs.where(model="a"), n=2)) == 2
    assert ws.logs.where(model="b").df()["topic"].isna().all()
    assert topics(ws.logs).df()["n"].sum() == 132
    with pytest.raises(ek.InputError, match=r"made with bag_of_words\(\)"):
        ws.logs.topics()


@pytest.mark.slow
def test_a_sample_is_random_though_some_rows_had_topics_already(ws, monkeypatch):
    # Ids decide the sample, and one sample in twenty misses by chance. So they start afresh.
    monkeypatch.setattr("tests.support.results._numbers", itertools.count())
    add(ws, each=100)
    topics(ws.logs.sample(30))
    topics(ws.logs.where(truth="refund"))
    table = topics(ws.logs, sample=60).df()
    assert table["n"].sum() == 60
    assert ((table["low"] < 1 / 3) & (table["high"] > 1 / 3)).all()
    assert topics(ws.logs, sample=None).df()["n"].tolist() == [100] * 3


@pytest.mark.slow
def test_a_session_is_read_whole_and_widens_the_interval_of_its_logs(ws):
    draw, start = random.Random(0), datetime(2026, 3, 1, tzinfo=UTC)
    rows = [
        {"session_id": str(n), "created_at": start + timedelta(seconds=turn), "input": text}
        for n in range(30)
        for turn, text in enumerate(["hi", *(question(USUAL[n % 3], draw) for _ in range(4))])
    ]
    add_logs(ws, rows, output="Yes.")
    assert topics(ws.sessions).df()["n"].tolist() == [10] * 3
    share = topics(ws.logs.where(input=ek.ne("hi"))).df().iloc[0]
    assert share["high"] - share["low"] > 0.3  # 120 independent rows would give 0.17.


@pytest.mark.slow
def test_a_judge_names_each_topic_in_one_call_that_goes_with_its_rows(ws):
    add(ws)
    words = topics(ws.logs)
    words[next(name for name in words.names if "parcel" in name)].save("saved")
    with OpenAIServer(lambda r: next(f'"About {s}"' for s in USUAL if s in r.text)) as server:
        for _ in range(2):
            named = topics(ws.logs, judge=server.model("gpt-4o-mini"))
    assert len(server.requests) == 3
    assert {name: truths(named[name]) for name in named.names} == {f"About {s}": {s} for s in USUAL}
    assert len(words) == 3
    assert truths(ws.datasets["saved"]) == {"parcel"}
    ws.logs.where(id=ws.logs.where(truth="parcel").df()["id"].tolist()).delete().delete_copies()
    assert len(ws.evaluator_logs) == 2
    assert holding(ws, "parcel") == []
    assert len(topics(ws.logs)) == 2
    ws.logs.drop_metric("topic")
    assert not list(Path(ws.path).glob("topics/*"))


@pytest.mark.slow
def test_an_endpoint_embeds_and_its_calls_go_with_their_rows(ws):
    add(ws)
    [secret] = add_logs(ws, [{"input": "refund money return zanzibar"}])
    with OpenAIServer(lambda request: bag_of_words(request.body["input"]).tolist()) as server:
        found = ws.logs.topics(embed=server.model("text-embedding-3-small"))
    assert found.df()["n"].tolist() == [41, 40, 40]
    ws.logs.where(id=secret).delete()
    assert holding(ws, "zanzibar") == []


@pytest.mark.slow
def test_words_that_only_deleted_rows_had_are_listed_and_leave_the_names(ws):
    add(ws, USUAL[1:])
    theirs = add(ws, ["refund"], each=30, wrap=lambda text: f"{text} Zanzibar")
    add(ws, ["refund"], each=10, seed=1)
    [name] = [name for name in topics(ws.logs, n=3).names if "zanzibar" in name]
    ws.logs.where(topic=name).save("matched")
    ws.logs.where(f"topic <> '{name}'").save("others")
    removal = ws.logs.where(id=theirs).delete()
    assert removal.copies == ["the names of topics, which have 1 word of theirs alone"]
    assert removal.delete_copies().copies == []
    assert holding(ws, "zanzibar") == []
    assert (len(ws.datasets["matched"]), len(ws.datasets["others"])) == (10, 80)
    add(ws, ["refund"], each=5, seed=2)
    found = topics(ws.logs)
    assert (found.names[2].split(",")[0], len(found[2])) == ("refund", 15)
    ws.check()


@pytest.mark.slow
def test_merged_topics_take_later_rows(ws, tmp_path):
    add(other := ek.open(tmp_path / "other"))
    names = topics(other.logs).names
    ws.merge(other.path)
    add(ws, each=2, seed=1)
    assert topics(ws.logs).df()[["topic", "n"]].values.tolist() == [[name, 42] for name in names]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "whole number"),
        ({"sample": 0.5}, "whole number"),
        ({"of": "inptu"}, "Did you mean 'input'"),
        ({"name": "verdict"}, "another name="),
        ({"embed": 3}, "embed= takes"),
        ({"embed": "./nowhere"}, "does not exist"),
        ({"embed": lambda texts: [[1.0]]}, "each text a list of numbers"),
    ],
)
def test_bad_arguments_are_refused(ws, options, message):
    ws.label(add(ws, each=2)[0], "verdict", "fine")
    with pytest.raises(ek.InputError, match=message):
        ws.logs.topics(**{"embed": bag_of_words} | options)
    assert "topic" not in ws.logs.columns


def test_no_rows_and_one_text(ws):
    assert topics(ws.logs).df().empty
    assert not topics(ws.logs).plot().data
    add_logs(ws, [{"input": "<b>'$1 refund$'</b>"}] * 3)
    assert topics(ws.logs).df()[["topic", "share"]].values.tolist() == [["refund", 1.0]]


@pytest.mark.parametrize("seed", range(5))
def test_separate_groups_are_recovered_and_the_silhouette_is_scikit_learns(seed):
    draw = np.random.default_rng(seed)
    truth = np.repeat(np.arange(count := draw.integers(3, 12)), 30)
    vectors = normalized(
        draw.normal(size=(count, 64))[truth] + 0.8 * draw.normal(size=(len(truth), 64))
    )
    groups = find_centres(vectors, np.ones(len(truth))).nearest(vectors)[0]
    assert adjusted_mutual_info_score(truth, groups) == pytest.approx(1)
    expected = silhouette_score(vectors, groups, metric="cosine")
    assert silhouette(vectors, groups) == pytest.approx(expected, abs=1e-4)


@pytest.mark.model
def test_the_default_model_finds_the_intents_of_banking77(ws, shared):
    require_local_model()
    asked = pd.read_csv(shared / "banking77" / "test.csv")
    ws.import_logs(asked.rename(columns={"text": "input"}))
    ws.logs.topics()
    rows = ws.logs.df(["topic", "metadata"])
    intents = [metadata["category"] for metadata in rows["metadata"]]
    assert adjusted_mutual_info_score(intents, rows["topic"]) >= 0.72
    assert len(ws.evaluator_logs) == 0


@pytest.mark.model
def test_a_model_is_read_from_a_folder(ws, tmp_path):
    require_local_model()
    from huggingface_hub import hf_hub_download

    texts = ["I forgot my password", "How do I reset my password?", "Is it raining?", "Rain today?"]
    add_logs(ws, [{"input": text} for text in texts])
    folder = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent
    assert ws.logs.topics(embed=folder).df()["n"].tolist() == [2, 2]
    with pytest.raises(ek.InputError, match=r"must hold tokenizer\.json"):
        ws.logs.topics(embed=tmp_path)


def test_new_topics_leave_the_one_that_a_person_gave(ws):
    first, *_ = add(ws, each=4)
    topics(ws.logs)
    ws.label(first, "topic", "by hand")
    topics(ws.logs, n=2)
    assert ws.logs.where(topic="by hand").df()["id"].tolist() == [first]


def test_another_function_of_the_same_name_replaces_the_topics(ws):
    add(ws, each=4)
    first = ws.logs.topics(embed=lambda texts: [["refund" in t, "refund" not in t] for t in texts])
    assert truths(first[1]) == {"refund"}
    then = ws.logs.topics(embed=lambda texts: [["parcel" in t, "parcel" not in t] for t in texts])
    assert truths(then[1]) == {"parcel"}


def test_topics_hide_no_field_of_that_name(ws):
    add_logs(ws, [{"input": f"refund money {n}", "metadata": {"topic": "own"}} for n in range(20)])
    with pytest.warns(UserWarning, match="topic_2"):
        topics(ws.logs)
    assert len(ws.logs.where(topic="own")) == 20
    assert "topic_2" in ws.logs.columns
    assert "topic_2" not in set(ws.logs.summary()["metric"])
