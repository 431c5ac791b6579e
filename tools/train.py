"""Runs BasicSR's train_pipeline on an options file; the same as `adanec train`."""

import sys

from adanec_plugin.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
