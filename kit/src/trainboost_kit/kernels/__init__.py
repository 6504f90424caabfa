"""Ops, the choice among their back ends, and the loading of C libraries."""
