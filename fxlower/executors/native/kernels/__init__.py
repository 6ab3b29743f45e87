"""The loops around expressions and microkernels. Each kernel is a set of tasks."""
