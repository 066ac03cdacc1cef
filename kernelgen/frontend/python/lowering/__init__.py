"""From a typed graph to instructions, by running the function on symbols."""
