"""Run-time checks: the primitive, what a failure is, and discharging the checks of a traced function."""
