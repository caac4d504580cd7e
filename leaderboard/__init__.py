"""What a result is and how results compare. Imports no torch."""
