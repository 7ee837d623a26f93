"""The engine and its decisions."""
