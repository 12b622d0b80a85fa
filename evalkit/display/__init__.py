"""Tables, charts, widgets and the report."""
