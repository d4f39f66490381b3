"""The benchmark's `serving` part: `python3 tests/bench serving --help`."""
