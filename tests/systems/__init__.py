"""Checks on other drivers, compilers and systems. `tests/drivers.mk` installs what each needs."""
