"""Many cells at once: the grid, its plan, and the launchers that carry it out."""
