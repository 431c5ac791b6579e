"""The expert and router interfaces, and their combination by output fusion or network interpolation."""
