"""The tests of `SchedulerConformance`: a module for each promise, and for each further topic."""
