"""Code that was written for NumPy, and the means to hold `gpufuse.jit` to NumPy's results."""
