"""What each `adanec` command does. `cli` parses the arguments."""
