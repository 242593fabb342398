"""Polls GitHub for every scale set, and sleeps when there is nothing to do."""

from runyard.listening.listener import listen
from runyard.listening.services import Services

__all__ = ["Services", "listen"]
