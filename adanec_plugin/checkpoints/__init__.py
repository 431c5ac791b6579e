"""Checkpoint files and state dicts: safe reading, key conversion and downloads."""
