"""The round of coin betting, and `kt` as a transformation."""
