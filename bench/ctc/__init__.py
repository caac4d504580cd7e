"""A finished CTC run as a recogniser, and what it writes for any audio."""
