# What `make run` excuses: bugs of the Makefile's torch that a later release fixes.
known_failures:
  - {bug: "pytorch:dtensor-norm-sum", reason: torch 2.14.1 fixes it}
