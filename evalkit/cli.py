"""The `evalkit` command. It exits with 1 when a check fails, and with 2 when it could not run."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

import evalkit as ek
from evalkit.core.errors import EvalkitError

_workspace = click.argument("workspace", default="evals")
_where = click.option("--where", metavar="SQL", multiple=True, help="Only results that meet this.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except EvalkitError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:  # click would exit with 1, which says that a check failed.
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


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
@click.argument("workspace")
@click.argument("query")
@click.option("--format", "form", type=click.Choice(["table", "json"]), help="By default, a table.")
def sql(workspace: str, query: str, form: str | None) -> None:
    """Run a SQL query.

    The tables are logs, steps, sessions, results, history, metrics, evaluator_logs and runs.
    """
    from evalkit.core.values import to_json

    rows = ek.open(workspace, create=False).sql(query)
    if form == "json":
        for row in rows.to_dict("records"):
            click.echo(to_json(row))
    else:
        shown = rows.astype(object).where(rows.notna(), "NULL")
        # By default pandas keeps six decimals, which prints the cost of a small call as 0.0.
        table = shown.to_string(index=False, float_format="{:.12g}".format)
        click.echo(table if len(rows) else "No rows.")


@main.command(name="import")
@click.argument("workspace")
@click.argument("sources", nargs=-1, required=True)
@click.option("--as", "table", type=click.Choice(["logs", "results"]), help="What the files hold.")
@_pairs_option("--column", "columns", metavar="OURS=THEIRS", help="Their column, or SQL over them.")
@_pairs_option("--default", "defaults", metavar="COLUMN=VALUE", help="For rows that have none.")
@click.option("--metric", "metrics", multiple=True, help="A column that holds scores.")
@click.option("--skip-bad-rows", is_flag=True, help="Import the rest, and list these.")
@click.option("--encoding", help="If it is not UTF-8.")
@click.option("--delimiter", help="What separates the fields of a line.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option("--day-first/--month-first", default=None, help="How to read 01/02/2026.")
@click.option("--sheet", help="Of a workbook.")
def import_(workspace: str, sources: tuple[str, ...], table: str | None, **options: Any) -> None:
    """Import files of logs or results, whole or not at all."""
    if Path(workspace).is_file():
        raise click.UsageError(f"{workspace} is a file. Name the workspace first, then the files.")
    ws = ek.open(workspace)
    read: Any = {"logs": ws.import_logs, "results": ws.import_results, None: ws.import_file}[table]
    click.echo(read(list(sources), **options))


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
) -> None:
    """Compare results with a baseline, to gate a build.

    It exits with 1 if a candidate lost, has errors or lacks cases, or if nothing was compared.
    """
    from evalkit.api.gate import gate_of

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
def check(workspace: str) -> None:
    """Verify every file of a workspace. It exits with 1 if any is damaged or missing."""
    ws = ek.open(workspace, create=False)
    try:
        ws.check()
    except ek.WorkspaceError as problems:
        click.echo(problems, err=True)
        sys.exit(1)
    click.echo(f"{ws.path} is sound: {len(ws.logs):,} logs and {len(ws.history):,} results.")
