"""The options schema, and the reader for YAML options files with `_base_` inheritance."""
