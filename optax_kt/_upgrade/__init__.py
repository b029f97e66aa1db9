"""Opens states that earlier releases saved. No other code knows their layouts."""
