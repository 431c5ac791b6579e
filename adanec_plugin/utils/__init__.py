"""Shared utilities: errors, atomic file writes, devices, extensions, progress, tables and tensors."""
