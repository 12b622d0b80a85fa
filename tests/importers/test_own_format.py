"""A format from outside the package."""

import sys

import pytest

import evalkit as ek

PACKAGE = """
import evalkit as ek

class Acme(ek.Format):
    name = "acme"
    holds = "results"
    endings = (".acme",)

    def recognizes(self, first, path):
        return "acme_version" in first

    def read(self, reader):
        for report in reader.records():
            for record in report.parts(report.value["checks"], "check"):
                with reader.reading(record):
                    asked, said = record.value["asked"], record.value["said"]
                    grade = {"metric": "Final Grade", "value": record.value["grade"]}
                    row = {"input": asked, "output": said, "team": "shop"}
                    reader.add_result(row, [grade | {"scale": (1, 5)}], key=asked)
                    usage = {"model": "m", "tokens_in": 1000, "tokens_out": 0}
                    reader.add_log(row | usage | {"result_id": asked})
"""
CHECK = {"asked": "Hi", "said": "Hello", "grade": 4}


@pytest.fixture
def install(write, monkeypatch):
    def install(entry):
        write("site/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
        write("site/acme-1.dist-info/entry_points.txt", f"[evalkit.formats]\nacme = {entry}\n")
        monkeypatch.syspath_prepend(write("site/acme_evalkit.py", PACKAGE).parent)

    yield install
    sys.modules.pop("acme_evalkit", None)


@pytest.mark.slow
def test_an_installed_format_is_recognized_and_gets_the_whole_pipeline(ws, write, values, install):
    install("acme_evalkit:Acme")
    path = write("a.json", {"acme_version": 1, "checks": [CHECK, {"asked": "Bye"}]})
    with pytest.raises(ek.InputError, match="check 2: the field 'said' is missing"):
        ws.import_file(path)
    done = ws.import_file(path, skip_bad_rows=True, prices={"m": ek.Price(2)})
    assert (done.format, done.added, len(done.skipped)) == ("acme", 1, 1)
    assert values("""select results.output, final_grade, results.metadata ->> 'team', logs.cost
        from results join logs on logs.result_id = results.id""") == [("Hello", 4, "shop", 0.002)]
    unmarked = write("in/b.acme", {"checks": [CHECK]})
    assert ws.import_results(unmarked.parent).duplicates == 1
    assert ws.import_logs(write("c.json", {"checks": [CHECK]}), format="Acme").duplicates == 1


def test_a_broken_package_stops_no_import(ws, write, install):
    install("acme_evalkit:Missing")
    with pytest.warns(UserWarning, match="'acme'.*cannot be loaded.*Missing"):
        assert ws.import_logs(write("a.csv", "model\nm\n")).added == 1


def test_format_takes_a_class_or_overrides_what_would_be_recognized(ws, write, values):
    class Lines(ek.Format):
        name = "lines"

        def read(self, reader):
            with reader.open(reader.paths[0]) as file:
                for number, line in enumerate(file, 1):
                    with reader.reading(ek.FileRecord(line, reader.paths[0], f"line {number}")):
                        reader.add_log({"tokens_in": line.strip()})

    done = ws.import_logs(write("a.log", "5\nmany\n"), format=Lines, skip_bad_rows=True)
    assert (done.added, done.skipped.place.tolist()) == (1, ["line 2"])
    like_litellm = write("b.jsonl", [{"model": "m", "call_type": "mine", "startTime": 1.7e9}])
    assert ws.import_logs(like_litellm, format="table").format == "JSON Lines"
    assert values("select metadata ->> 'call_type' from logs where model = 'm'") == [("mine",)]


@pytest.mark.parametrize(
    ("source", "format", "message"),
    [
        ("a.csv", "langfus", "Did you mean 'langfuse'"),
        ("a.csv", dict, "subclass of ek.Format"),
        ("a.csv", ek.Format, "needs a name"),
        ([{"model": "m"}], "litellm", "reads files"),
    ],
)
def test_a_wrong_format_is_named(ws, source, format, message):
    with pytest.raises(ek.InputError, match=message):
        ws.import_logs(source, format=format)
