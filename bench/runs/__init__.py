"""A cell is one run to be made: its identity, its status, and how it is carried out."""
