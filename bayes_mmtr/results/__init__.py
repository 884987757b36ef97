"""A finished fit in the user's units: its record, prediction, tables, checks and storage."""
