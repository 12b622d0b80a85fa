"""The SQL that makes a row for each conversation from its logs.

An application may send the whole conversation with each call, only its latest part, or only the
new message. The messages are put together so that all three give the same.
"""

from evalkit.core.sessions import SESSION_KEYS
from evalkit.store.sql import literal

_PATHS = ", ".join(literal(f'$."{key}"') for key in SESSION_KEYS)
# Older logs, and those of formats that know no sessions, have the id only in their metadata.
SESSION_OF_LOG = f"""coalesce(session_id,
    list_filter(json_extract_string(metadata, [{_PATHS}]), lambda id: id <> '')[1])"""


def sessions(logs: str, feedback: str, position: str) -> str:
    """SQL for the rows of `sessions`.

    Args:
        logs: SQL for the stored logs.
        feedback: SQL for the stored feedback.
        position: SQL for a log's place in the order in which they were added.
    """
    return f"""with calls as not materialized (
    select *, (created_at, place) as moment from (
        select *, {SESSION_OF_LOG} as session, {position} as place,
            coalesce(not success, error is not null) as failed
        from {logs}
    ) where session is not null
), totals as (
    select session as id, min(created_at) as created_at, min(place) as place, count(*) as calls,
        count(*) filter (failed) as errors, sum(duration_ms) filter (not failed) as duration_ms,
        {_total("tokens_in")}::bigint as tokens_in,
        {_total("if(request_type = 'embeddings', 0, tokens_out)")}::bigint as tokens_out,
        {_total("cost")} as cost,
        (sum(md5_number_lower(calls.id)) % (1::bigint << 62))::bigint as calls_digest
    from calls group by session
), thumbs as (
    -- The thumb that was given last in a conversation is the verdict on it.
    select session as id, arg_max(nullif(coalesce(given, feedback), 0), moment) as feedback
    from calls left join (
        select row_id as id, arg_max(feedback, created_at) as given from {feedback}
        where row_table = 'logs' group by row_id
    ) using (id) group by session
), shared_metadata as (
    select id, json_group_object(key, value)::varchar as metadata from (
        select session as id, key, any_value(json_extract(metadata, pointer)) as value
        from (
            select session, metadata, unnest(json_keys(metadata)) as key,
                '/' || replace(replace(key, '~', '~0'), '/', '~1') as pointer
            from calls
        ) group by all having count(distinct json_extract(metadata, pointer)) = 1
    ) group by id
), {_CONVERSATIONS}
select id, created_at, turns, calls, messages, input, output, duration_ms, tokens_in, tokens_out,
    cost, errors, metadata, feedback, json_fields, calls_digest, place as _position
from totals left join conversations using (id) left join shared_metadata using (id)
left join thumbs using (id)"""


def _total(value: str) -> str:
    """A sum that is unknown if any successful call's share is."""
    return f"if(bool_or(not failed and {value} is null), null, sum({value}))"


_CONVERSATIONS = """exchanges as (
    select session, moment, event_id, output, list_contains(json_fields, 'output') as is_json,
        case
            when not coalesce(list_contains(json_fields, 'input'), false)
                then [json_object('role', 'user', 'content', input)]
            when json_exists(input, '$[0].role') then json_extract(input, '$[*]')
            else [json_object('role', 'user', 'content', input::json)]
        end as sent,
        case
            when failed or output is null then []
            when is_json and json_exists(output, '$[0].function.name')
                then [json_object('role', 'assistant', 'content', null, 'tool_calls', output::json)]
            else [json_object('role', 'assistant', 'content', output)]
        end as reply,
        list_transform(sent, lambda turn: turn ->> 'role') as roles,
        -- Where the assistant last spoke, in a call that sends earlier turns again.
        len(roles) + 1 - list_position(list_reverse(roles), 'assistant') as resent
    from calls where input is not null and request_type is distinct from 'embeddings'
    -- A call that failed was made again, unless the conversation ended on it.
    qualify not failed or moment = max(moment) over (partition by session)
), advances as (
    select *,
        list_filter(sent[coalesce(resent, 1):],
            lambda turn: (turn ->> 'role') not in ('system', 'developer')) as news
    from exchanges
    qualify resent is not null or count(resent) over (partition by session) = 0
), distinct_advances as (
    -- A guard, a router or a second try is shown the same turn. The last to answer it counts.
    from advances qualify row_number() over (
        partition by session, news::varchar, if(resent is null, coalesce(event_id, moment::varchar),
            len(list_filter(roles, lambda role: role = 'assistant'))::varchar)
        order by moment desc
    ) = 1
), pieces as (
    select *, if(row_number() over turns = 1, sent, news)
        || if(resent is null or lead(session) over turns is null, reply, []) as piece
    from distinct_advances window turns as (partition by session order by moment)
), joined as (
    select session as id, flatten(list(piece order by moment)) as stitched,
        arg_max(sent || reply, (len(sent), moment)) as longest,
        arg_max_null(if(len(reply) > 0, output, null), moment) as output,
        arg_max_null(is_json and len(reply) > 0, moment) as output_is_json
    from pieces group by session
), conversations as (
    select id, output, if(len(stitched) > len(longest), stitched, longest) as whole,
        to_json(whole)::varchar as messages,
        list_filter(whole, lambda turn: (turn ->> 'role') = 'user') as asked,
        len(asked) as turns, asked[1] ->> 'content' as input,
        list_filter([
            if(json_type(asked[1], '$.content') in ('ARRAY', 'OBJECT'), 'input', null),
            if(output_is_json, 'output', null)
        ], lambda name: name is not null) as json_fields
    from joined
)"""
