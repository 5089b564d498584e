"""Shows a run to people: in the terminal while it lasts and at its end, and as a page."""
