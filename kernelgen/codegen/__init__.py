"""From a loop tree to a typed statement tree."""
