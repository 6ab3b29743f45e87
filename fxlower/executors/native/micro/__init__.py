"""Microkernels: the routines whose working set is held in registers."""
