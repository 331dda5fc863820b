"""Measurements. docs/performance.md has their methods and latest figures."""
