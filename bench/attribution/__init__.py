"""Which states a trained system relies on, and which moments of a clip."""
