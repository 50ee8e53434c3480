"""`@suite` functions under pytest: a test for each case, and one session for them all."""
