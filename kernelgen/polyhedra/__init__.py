"""isl by dimension name, and the budget it works under."""
