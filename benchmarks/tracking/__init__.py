"""`tracking` beside peers that are tuned for each stream in hindsight."""
