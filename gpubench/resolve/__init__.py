"""defaults < preset < flags -> a valid plan, before any work."""

from gpubench.resolve.plan import Plan, resolve

__all__ = ["Plan", "resolve"]
