"""Runs BasicSR's test_pipeline on an options file; the same as `adanec test`."""

import sys

from adanec_plugin.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
