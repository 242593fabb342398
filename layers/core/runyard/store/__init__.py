"""Where records are kept."""

from runyard.store.base import Conflict, Damaged, NewerFormat, Store

__all__ = ["Conflict", "Damaged", "NewerFormat", "Store"]
