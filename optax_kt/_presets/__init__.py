"""`auto` and `kt_adam`, and their parts."""
