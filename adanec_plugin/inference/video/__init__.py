"""Reflection removal for videos. Its modules need PyAV, which is the `video` extra."""
