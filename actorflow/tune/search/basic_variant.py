"""The default searcher."""

from actorflow.tune.search._searchers import BasicVariantGenerator

__all__ = ["BasicVariantGenerator"]
