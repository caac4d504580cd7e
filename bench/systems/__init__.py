"""A system maps audio to scores: a network, a fusion, a recogniser of lyrics, a baseline."""
