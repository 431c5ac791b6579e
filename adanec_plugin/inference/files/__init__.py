"""Processing files and directories: planning, the output manifest and the gallery."""
