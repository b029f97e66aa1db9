"""`auto` at the sizes of real models. Each module is a command that writes one table."""
