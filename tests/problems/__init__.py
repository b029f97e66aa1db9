"""What the tests and the benchmarks both run. It is not part of the installed package."""
