"""The infrastructure of a run: its directory, its identity and its processes."""
