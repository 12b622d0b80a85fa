"""What the explorer and the report show: state in, JSON out.

Each view is a module with a `State` and plain functions of a `Scope` and that state, which return a
page of rows or an aggregate. A module of the same name in `web/` draws it. `router` takes the
requests of a host, which is the notebook's widget or the server. The report embeds the data of
`detail`, `changes` and `scenarios` in its page instead.
"""
