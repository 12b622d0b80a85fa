"""The notebook explorer.

Each view has a Python module and a JavaScript module in `static/`. The page holds a view's
`State` and sends it with every request; the Python side is plain functions of a `Scope` and that
state, which return a page of rows or an aggregate. `session` routes between the two.
"""
