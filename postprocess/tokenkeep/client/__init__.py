"""The trainer's client: it opens episodes, reads their samples as arrays, and changes the weights."""

from .asynchronous import AsyncClient, AsyncRollout
from .batch import pad
from .errors import ClientError
from .feed import FinishedEpisode
from .sample import Sample
from .synchronous import Client, Rollout

__all__ = ["AsyncClient", "AsyncRollout", "Client", "ClientError", "FinishedEpisode", "Rollout", "Sample", "pad"]
