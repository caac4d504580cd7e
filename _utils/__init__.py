"""Plumbing that knows nothing of speech. Every folder may import it."""
