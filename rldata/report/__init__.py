"""The `check` and `preview` commands."""
