"""The default method for large models that are not linear: networks, embeddings, many groups."""

from downslope.methods.schedule_free.stages import Adaptive, solve

__all__ = ["Adaptive", "solve"]
