"""Running cases and scoring rows."""
