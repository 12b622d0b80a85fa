"""The `evalkit` command. It exits with 1 when a check fails, and with 2 when it could not run."""

import functools
import io
import sys
import threading
import traceback
import webbrowser
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

import evalkit as ek
from evalkit.core.errors import EvalkitError, describe


def _note_json(ctx: click.Context, param: click.Parameter, given: bool) -> bool:
    ctx.meta["json"] = given  # So that an error is printed as JSON too.
    return given


def _echo_json(value: Any) -> None:
    from evalkit.core.values import to_json

    click.echo(to_json(value))


_workspace = click.argument("workspace", default="evals")
_where = click.option("--where", metavar="SQL", multiple=True, help="Only results that meet this.")
_json = click.option(
    "--json",
    "as_json",
    is_flag=True,
    callback=_note_json,
    is_eager=True,
    help="Print one JSON object, for programs.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # Windows would write redirected output in a code page that lacks the tables' signs.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="replace")
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, BrokenPipeError):
            raise
        # click and Python would exit with 1 for these, which says that a check failed.
        except (KeyboardInterrupt, click.Abort):
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except Exception as error:
            if isinstance(error, click.ClickException):
                cause = error.format_message()
                error.show()
            elif isinstance(error, EvalkitError | OSError):
                click.echo(f"Error: {(cause := str(error))}", err=True)
            else:
                cause = describe(error)
                traceback.print_exc()
            if ctx.meta.get("json"):
                _echo_json({"error": cause})
            ctx.exit(2)


def _pairs(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if wrong := [pair for pair in given if "=" not in pair]:
        raise click.BadParameter(f"{wrong[0]!r} is not NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in given)


_pairs_option = partial(click.option, multiple=True, callback=_pairs)
_limit_option = partial(click.option, multiple=True, metavar="[METRIC=]NUMBER")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ek.__version__)
def main() -> None:
    """Evaluate LLM applications. Start with `evalkit demo`.

    A command's WORKSPACE is a folder or an s3:// address. Where it is optional, it is `evals`.
    """


@main.command()
@click.argument("folder", default="evalkit-demo", type=click.Path(file_okay=False, path_type=Path))
def demo(folder: Path) -> None:
    """Go from the bundled calls to a decision and a report. It needs no key and no network."""
    ws = ek.demo(folder / "evals")
    if "models" not in ws.evaluations or ws.evaluations["models"].status == "error":
        models = ws.sql("select distinct model from logs order by model")["model"]
        ws.evaluation("models", [ws.logs.where(model=model).save(model) for model in models])
    comparison = ws.results.where(model="smollm2-135m").compare(by="prompt", baseline="one-word")
    ws.results.report(folder / "report.html")
    click.echo(
        "Two small local models labelled 150 messages positive or negative, under three prompts.\n"
        "The calls are real; the prices are assumed and the thumbs generated.\n\n"
        f"Which model is cheaper, faster and better liked?\n\n{ws.evaluations['models']}\n\n"
        f"Which prompt suits smollm2-135m?\n\n{comparison}\n\n"
        f"Charts and cases: {folder / 'report.html'}\n"
        f"In Python:        ws = evalkit.open({str(folder / 'evals')!r})"
    )


@main.command()
@_workspace
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@click.option("--open/--no-open", "opens", default=True, help="Whether to open a browser.")
@click.option("--read-only", is_flag=True, help="Refuse thumbs, labels and every other change.")
def view(workspace: str, port: int, opens: bool, read_only: bool) -> None:
    """Open the explorer in a browser, until Ctrl-C.

    Only this machine can reach it, and only with the token in the address that it prints.
    """
    from evalkit.display.server import Server
    from evalkit.display.views.router import Router

    ws = ek.open(workspace, create=False, read_only=read_only)
    with (
        Server(Router.of(ws, functools.partial(ek.Dataset, ws)), port) as server,
        suppress(KeyboardInterrupt),
    ):
        click.echo(f"Exploring {ws.path}. Ctrl-C stops it.\n{server.address}")
        if opens:  # In a thread, since a browser in the terminal returns only when it is closed.
            threading.Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
        server.serve_forever()


@main.command()
@click.argument("workspace")
@click.argument("query")
@click.option("--format", "form", type=click.Choice(["table", "json"]), help="By default, a table.")
def sql(workspace: str, query: str, form: str | None) -> None:
    """Run a SQL query.

    The tables are logs, steps, sessions, results, history, metrics, evaluator_logs and runs.
    """
    rows = ek.open(workspace, create=False).sql(query)
    if form == "json":
        for row in rows.to_dict("records"):
            _echo_json(row)
    else:
        shown = rows.astype(object).where(rows.notna(), "NULL")
        # By default pandas keeps six decimals, which prints the cost of a small call as 0.0.
        table = shown.to_string(index=False, float_format="{:.12g}".format)
        click.echo(table if len(rows) else "No rows.")


@main.command(name="import")
@click.argument("workspace")
@click.argument("sources", nargs=-1, required=True)
@click.option("--as", "table", type=click.Choice(["logs", "results"]), help="What the files hold.")
@click.option("--format", help="Its name, if it is not recognized.")
@_pairs_option("--column", "columns", metavar="OURS=THEIRS", help="Their column, or SQL over them.")
@_pairs_option("--default", "defaults", metavar="COLUMN=VALUE", help="For rows that have none.")
@click.option("--metric", "metrics", multiple=True, help="A column that holds scores.")
@click.option("--skip-bad-rows", is_flag=True, help="Import the rest, and list these.")
@click.option("--encoding", help="If it is not UTF-8.")
@click.option("--delimiter", help="What separates the fields of a line.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option("--day-first/--month-first", default=None, help="How to read 01/02/2026.")
@click.option("--sheet", help="Of a workbook.")
@_json
def import_(
    workspace: str, sources: tuple[str, ...], table: str | None, as_json: bool, **options: Any
) -> None:
    """Import files of logs or results, whole or not at all."""
    if Path(workspace).is_file():
        raise click.UsageError(f"{workspace} is a file. Name the workspace first, then the files.")
    ws = ek.open(workspace)
    read: Any = {"logs": ws.import_logs, "results": ws.import_results, None: ws.import_file}[table]
    imported = read(list(sources), **options)
    if as_json:
        fields = {name: x for name, x in vars(imported).items() if not name.startswith("_")}
        _echo_json(fields)
    else:
        click.echo(imported)


@main.command()
@_workspace
@click.option("--by", multiple=True, help="What tells variants apart; by default, what varies.")
@click.option("--baseline", help="By default, the oldest variant. Or: previous.")
@click.option("--candidate", "candidates", multiple=True, help="By default, every other variant.")
@click.option("--metric", "metrics", multiple=True, help="By default, every metric.")
@_limit_option("--tolerance", help="Demand proof of no greater loss: 0.02 is 2 points.")
@_limit_option("--at-least", help="The lowest pass rate or mean score.")
@click.option(
    "--max-errors", metavar="SHARE", help="How many rows may be errors: 0.005 is 1 in 200."
)
@click.option("--max-broken", metavar="N", help="The most cases that may break on a metric.")
@_where
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@_json
def compare(
    workspace: str,
    by: tuple[str, ...],
    baseline: str | None,
    candidates: tuple[str, ...],
    metrics: tuple[str, ...],
    tolerance: tuple[str, ...],
    at_least: tuple[str, ...],
    max_errors: str | None,
    max_broken: str | None,
    where: tuple[str, ...],
    markdown: bool,
    as_json: bool,
) -> None:
    """Compare results with a baseline, to gate a build.

    It exits with 1 if a candidate lost, has errors or lacks cases, or if nothing was compared.
    """
    from evalkit.api.gate import gate_of
    from evalkit.display.verdicts import comparison_record

    if markdown and as_json:
        raise click.UsageError("Choose one of --markdown and --json.")
    limits = vars(gate_of(tolerance, max_errors, max_broken, at_least))
    results = ek.open(workspace, create=False).results.where(*where)
    is_execution = baseline and len(results.where(execution=baseline))
    if is_execution and not by:
        by = ("execution",)
    if is_execution and by == ("execution",) and candidates:
        # A build is gated because it is new, and was not picked from the others for its score.
        named = results.where(execution=[baseline, *candidates])
        results = named if all(len(named.where(execution=c)) for c in candidates) else results
    comparison = results.compare(
        by or None, baseline, metrics or None, candidates=list(candidates) or None
    )
    problems = comparison.problems(**limits)
    if as_json:
        outcome = {"passed": not problems, "problems": problems}
        _echo_json(outcome | comparison_record(comparison._evidence))
        sys.exit(1 if problems else 0)
    click.echo(comparison.markdown(**limits) if markdown else comparison)
    if problems:
        click.echo("\n".join(["", *problems]), err=True)
        sys.exit(1)
    if not markdown:
        click.echo()
        comparison.check(**limits)


@main.command()
@_workspace
@click.option("-o", "--output", default="report.html", help="Ends in .html, .json or .md.")
@click.option("-n", "--last", type=int, default=10, help="How many of the newest executions.")
@click.option("--baseline", help="What to compare with.")
@_where
def report(
    workspace: str, output: str, last: int, baseline: str | None, where: tuple[str, ...]
) -> None:
    """Write a report of the results that works offline."""
    results = ek.open(workspace, create=False).results.where(*where)
    click.echo(f"Wrote {results.report(output, last=last, baseline=baseline)}")


@main.command()
@click.argument("workspace")
@click.argument("others", nargs=-1, required=True)
def merge(workspace: str, others: tuple[str, ...]) -> None:
    """Bring other workspaces into this one. It is safe to repeat."""
    opened = [ek.open(other, create=False) for other in others]
    ws = ek.open(workspace)
    for other in opened:
        click.echo(ws.merge(other))


@main.command()
@_workspace
@click.option("--replaced", is_flag=True, help="Also remove results that later runs replaced.")
@click.option("--keep-executions", type=int, metavar="N", help="Also remove all but the newest N.")
@click.option("--orphans", is_flag=True, help="Accept lost files; remove their rows' scores.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before removing rows.")
def clean(workspace: str, dry_run: bool, yes: bool, **what: Any) -> None:
    """Drop expired cache entries and, only when asked, old results."""
    ws = ek.open(workspace, create=False)
    plan = ws.clean(**what, dry_run=True)
    removes_rows = plan.results or plan.metrics or plan.feedback or plan.evaluator_logs
    if dry_run:
        click.echo(plan)
    elif yes or not removes_rows or click.confirm(f"{plan}\nGo on?", abort=True):
        click.echo(ws.clean(**what))


@main.command()
@_workspace
@_json
def check(workspace: str, as_json: bool) -> None:
    """Verify every file of a workspace. It exits with 1 if any is damaged or missing."""
    ws = ek.open(workspace, create=False)
    try:
        ws.check()
    except ek.WorkspaceError as problems:
        if as_json:
            _echo_json(
                {"passed": False, "problems": str(problems).splitlines(), "workspace": ws.path}
            )
        else:
            click.echo(problems, err=True)
        sys.exit(1)
    if as_json:
        counts = {"logs": len(ws.logs), "results": len(ws.history)}
        _echo_json({"passed": True, "problems": [], "workspace": ws.path, **counts})
        return
    click.echo(f"{ws.path} is sound: {len(ws.logs):,} logs and {len(ws.history):,} results.")
