"""The searcher that learns from earlier trials."""

from actorflow.tune.search._searchers import OptunaSearch

__all__ = ["OptunaSearch"]
