"""The SQL that decides which results are current, and which a later run has replaced.

It is worked out from the rows at query time, so it stays right when workspaces are combined.
"""

_VARIANT = "execution, target, model, prompt"


def latest_runs(runs: str) -> str:
    """SQL for the last that is known of each variant of each run."""
    return f"""select * from {runs}
qualify row_number() over (partition by run, {_VARIANT} order by created_at desc) = 1"""


def replaced(results: str, runs: str) -> str:
    """SQL for the ids of the results that are not current.

    Results are ranked: those of finished runs above those of unfinished ones, then the later above
    the earlier. A whole run hides each lower-ranked run of its variant with which it shares a
    case. Of what is left, the top result of each case and iteration is current.
    """
    return f"""with contested as (
    -- Most variants are run once, and need no ranking.
    select {_VARIANT} from {results} group by all
    having min(run) <> max(run) or min(stored_at) <> max(stored_at)
        and count(distinct hash(scenario, iteration)) < count(*)
), ranked as (
    select r.id, r.run, r.execution, r.target, r.model, r.prompt, r.scenario, r.iteration,
        r.stored_at, coalesce(s.whole, false) as whole,
        epoch_us(coalesce(if(s.whole, s.started_at, null), r.stored_at))
            + if(coalesce(s.finished, true), 1::bigint << 60, 0) as rank
    from {results} as r
    semi join contested as c on {_same_variant("r", "c")}
    left join ({latest_runs(runs)}) as s on s.run = r.run and {_same_variant("r", "s")}
), hidden as (
    -- Scenarios by hand go on arriving under one run, so only those before `top` are hidden.
    select run, {_VARIANT}, max(top) as top from (
        select *, max(if(whole, rank, null)) over (partition by {_VARIANT}, scenario) as top
        from ranked
    ) where rank < top group by all
), marked as (
    select r.*, coalesce(r.rank < h.top, false) as hidden
    from ranked as r left join hidden as h on h.run = r.run and {_same_variant("r", "h")}
)
select id from marked
qualify hidden or row_number() over (
    partition by {_VARIANT}, scenario, iteration order by hidden, rank desc, stored_at desc, id
) > 1"""


def _same_variant(left: str, right: str) -> str:
    names = _VARIANT.split(", ")
    return " and ".join(f"{left}.{name} is not distinct from {right}.{name}" for name in names)
