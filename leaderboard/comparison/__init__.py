"""From runs to rows, ranks, paired tests and overall scores."""
