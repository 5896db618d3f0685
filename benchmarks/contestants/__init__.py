"""Processes that train one workload and time a turn of steps whenever they are told to."""
