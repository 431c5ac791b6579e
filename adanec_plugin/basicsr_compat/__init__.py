"""Every replacement of BasicSR's behavior, each with its reason."""
