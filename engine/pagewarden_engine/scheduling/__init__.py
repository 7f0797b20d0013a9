"""The ledger and the scheduler. Plain Python with no clock or I/O, so a simulation can drive it."""
