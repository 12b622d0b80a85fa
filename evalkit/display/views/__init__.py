"""What the explorer and the report show: state in, JSON out.

Each view is a module with a state, plain functions of a `ViewScope` and that state, which return a
page of rows or an aggregate, and a `VIEW` that lists them. A module of the same name in `web/`
draws it. `router` takes the requests of a host, which is the notebook's widget or the server. The
report embeds the data of `detail`, `changes` and `scenarios` in its page instead.
"""
