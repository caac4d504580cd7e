"""How hidden states reach a head: the feature cache and the three feeds."""
