"""Times and memory on this machine, on one rank and on several."""
