-- This workspace's tables, for plain DuckDB. In this folder: duckdb -init views.sql
-- From another folder, first: SET file_search_path = '<this folder>';
-- evalkit rewrites this file when a metric is added.

set TimeZone = 'UTC';

create or replace view stored_metrics as
select * from read_parquet('metrics/part-*.parquet', hive_partitioning = false)
-- A merged file lists those that it replaces, which a crash may have left behind.
where parse_filename(filename) not in (
    select unnest(decode(value)::json::varchar[]) from parquet_kv_metadata('metrics/part-*.parquet')
    where key = 'replaces'
);

create or replace view stored_feedback as
select * from read_parquet('feedback/part-*.parquet', hive_partitioning = false)
-- A merged file lists those that it replaces, which a crash may have left behind.
where parse_filename(filename) not in (
    select unnest(decode(value)::json::varchar[]) from parquet_kv_metadata('feedback/part-*.parquet')
    where key = 'replaces'
);

create or replace view stored_runs as
select * from read_parquet('runs/part-*.parquet', hive_partitioning = false)
-- A merged file lists those that it replaces, which a crash may have left behind.
where parse_filename(filename) not in (
    select unnest(decode(value)::json::varchar[]) from parquet_kv_metadata('runs/part-*.parquet')
    where key = 'replaces'
);

create or replace view stored_logs as
select * from read_parquet('logs/part-*.parquet', hive_partitioning = false)
-- A merged file lists those that it replaces, which a crash may have left behind.
where parse_filename(filename) not in (
    select unnest(decode(value)::json::varchar[]) from parquet_kv_metadata('logs/part-*.parquet')
    where key = 'replaces'
);

create or replace view stored_evaluator_logs as
select * from read_parquet('evaluator_logs/part-*.parquet', hive_partitioning = false)
-- A merged file lists those that it replaces, which a crash may have left behind.
where parse_filename(filename) not in (
    select unnest(decode(value)::json::varchar[]) from parquet_kv_metadata('evaluator_logs/part-*.parquet')
    where key = 'replaces'
);

create or replace view stored_results as
select * from read_parquet('results/part-*.parquet', hive_partitioning = false)
-- A merged file lists those that it replaces, which a crash may have left behind.
where parse_filename(filename) not in (
    select unnest(decode(value)::json::varchar[]) from parquet_kv_metadata('results/part-*.parquet')
    where key = 'replaces'
);

create or replace view replaced_results as
with contested as (
    -- Most variants are run once, and need no ranking.
    select execution, target, model, prompt from stored_results group by all
    having min(run) <> max(run) or min(stored_at) <> max(stored_at)
        and count(distinct hash(scenario, iteration)) < count(*)
), ranked as (
    select r.id, r.run, r.execution, r.target, r.model, r.prompt, r.scenario, r.iteration,
        r.stored_at, coalesce(s.whole, false) as whole,
        epoch_us(coalesce(if(s.whole, s.started_at, null), r.stored_at))
            + if(coalesce(s.finished, true), 1::bigint << 60, 0) as rank
    from stored_results as r
    semi join contested as c on r.execution is not distinct from c.execution and r.target is not distinct from c.target and r.model is not distinct from c.model and r.prompt is not distinct from c.prompt
    left join (select * from stored_runs
qualify row_number() over (partition by run, execution, target, model, prompt order by created_at desc) = 1) as s on s.run = r.run and r.execution is not distinct from s.execution and r.target is not distinct from s.target and r.model is not distinct from s.model and r.prompt is not distinct from s.prompt
), hidden as (
    -- Scenarios by hand go on arriving under one run, so only those before `top` are hidden.
    select run, execution, target, model, prompt, max(top) as top from (
        select *, max(if(whole, rank, null)) over (partition by execution, target, model, prompt, scenario) as top
        from ranked
    ) where rank < top group by all
), marked as (
    select r.*, coalesce(r.rank < h.top, false) as hidden
    from ranked as r left join hidden as h on h.run = r.run and r.execution is not distinct from h.execution and r.target is not distinct from h.target and r.model is not distinct from h.model and r.prompt is not distinct from h.prompt
)
select id from marked
qualify hidden or row_number() over (
    partition by execution, target, model, prompt, scenario, iteration order by hidden, rank desc, stored_at desc, id
) > 1;

create or replace view logs as
select r.id, r.event_id, r.created_at, r.provider, r.model, r.request_type, r.success, r.status_code, r.error, r.cached, r.duration_ms, r.ttft_ms, r.tokens_in, r.tokens_out, r.tokens_total, r.tokens_cached, r.tokens_reasoning, r.cost, r.input, r.output, r.request, r.response, r.metadata, nullif(coalesce(m.feedback, r.feedback), 0) as feedback, r.result_id, r.attempts, r.cost_source, m."contains" as "contains", m."grade" as "grade", m."tone" as "tone"
from stored_logs as r left join (
    select row_id,
        arg_max_null(value, if(metric = 'contains' and row_table = 'logs', created_at, null)) as "contains",
        arg_max_null(value, if(metric = 'grade' and row_table = 'logs', created_at, null)) as "grade",
        arg_max_null(label, if(metric = 'tone' and row_table = 'logs', created_at, null)) as "tone",
        arg_max(feedback, created_at) filter (feedback is not null and row_table = 'logs') as feedback
    from (select * from stored_metrics union all by name select * from stored_feedback)
    group by row_id
) as m on m.row_id = r.id;

create or replace view evaluator_logs as
select r.id, r.event_id, r.created_at, r.provider, r.model, r.request_type, r.success, r.status_code, r.error, r.cached, r.duration_ms, r.ttft_ms, r.tokens_in, r.tokens_out, r.tokens_total, r.tokens_cached, r.tokens_reasoning, r.cost, r.input, r.output, r.request, r.response, r.metadata, nullif(coalesce(m.feedback, r.feedback), 0) as feedback, r.result_id, r.attempts, r.cost_source
from stored_evaluator_logs as r left join (
    select row_id,
        arg_max(feedback, created_at) filter (feedback is not null and row_table = 'evaluator_logs') as feedback
    from (select * from stored_feedback)
    group by row_id
) as m on m.row_id = r.id;

create or replace view results as
select r.id, r.execution, r.run, r.scenario, r.case_version, r.iteration, r.target, r.provider, r.model, r.params, r.prompt, r.prompt_version, r.created_at, r.tags, r.input, r.output, r.expected, r.context, r.retrieved, r.tool_calls, r.messages, r.error, r.duration_ms, r.tokens_in, r.tokens_out, r.cost, r.metadata, nullif(coalesce(m.feedback, r.feedback), 0) as feedback, r.expected_tool_calls, r.goal, r.cost_source, m."exact_match" as "exact_match", m."fluency" as "fluency"
from (select * from stored_results anti join replaced_results using (id)) as r left join (
    select row_id,
        arg_max_null(value, if(metric = 'exact_match' and row_table = 'results', created_at, null)) as "exact_match",
        arg_max_null(value, if(metric = 'fluency' and row_table = 'results', created_at, null)) as "fluency",
        arg_max(feedback, created_at) filter (feedback is not null and row_table = 'results') as feedback
    from (select * from stored_metrics union all by name select * from stored_feedback)
    group by row_id
) as m on m.row_id = r.id;

create or replace view history as
select r.id, r.execution, r.run, r.scenario, r.case_version, r.iteration, r.target, r.provider, r.model, r.params, r.prompt, r.prompt_version, r.created_at, r.tags, r.input, r.output, r.expected, r.context, r.retrieved, r.tool_calls, r.messages, r.error, r.duration_ms, r.tokens_in, r.tokens_out, r.cost, r.metadata, nullif(coalesce(m.feedback, r.feedback), 0) as feedback, r.expected_tool_calls, r.goal, r.cost_source, m."exact_match" as "exact_match", m."fluency" as "fluency"
from stored_results as r left join (
    select row_id,
        arg_max_null(value, if(metric = 'exact_match' and row_table = 'results', created_at, null)) as "exact_match",
        arg_max_null(value, if(metric = 'fluency' and row_table = 'results', created_at, null)) as "fluency",
        arg_max(feedback, created_at) filter (feedback is not null and row_table = 'results') as feedback
    from (select * from stored_metrics union all by name select * from stored_feedback)
    group by row_id
) as m on m.row_id = r.id;

create or replace view metrics as
select row_id, metric, value, label, passed, rating, reason, error, kind, scale_low, scale_high, higher_is_better, evaluator, created_at from stored_metrics
qualify row_number() over (partition by row_table, row_id, metric order by created_at desc) = 1;

create or replace view runs as
select * from stored_runs
qualify row_number() over (partition by run, execution, target, model, prompt order by created_at desc) = 1;
