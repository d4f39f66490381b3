"""The benchmark's `generation` part: `python3 tests/bench generation --help`."""
