"""Timing, tables, gradients' errors and hosts, for all the benchmarks."""
