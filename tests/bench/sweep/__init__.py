"""The sweep: ordinary graphs of every family, at seeded sizes, to find where gpufuse is slow."""
