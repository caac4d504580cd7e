"""Heads that are fitted from statistics, not trained by gradient. docs/classical.md has them."""
