"""Workloads for tests: built by hand or at random, run through a daemon, and held to NumPy."""
