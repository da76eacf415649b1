"""Features on disk, keyed by a hash of the image or text and by the backbone's fingerprint."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from cmbrl.errors import InputError
from cmbrl.storage.files import cache_folder

LOCK_WAIT_SECONDS = 600


class FeatureCache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        database.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)")

    def get(self, key: bytes) -> Tensor | None:
        query = "SELECT value FROM features WHERE image = ?"
        found = self.database.execute(query, (key,)).fetchone()
        return None if found is None else torch.tensor(np.frombuffer(found[0], np.float32))

    def put(self, features: Mapping[bytes, Tensor]) -> None:
        """Store them in one transaction, so that an interruption loses no finished batch."""
        rows = [(key, value.numpy().tobytes()) for key, value in features.items()]
        with self.database:
            self.database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)


@contextmanager
def open_cache(fingerprint: str | None) -> Iterator[FeatureCache]:
    """Open a backbone's cache. Without a fingerprint, the cache is gone after the block."""
    folder = cache_folder()
    path = folder / f"features-{fingerprint}.sqlite" if fingerprint else ""
    try:
        if fingerprint:
            folder.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS)) as database:
            yield FeatureCache(database)
    except (sqlite3.DatabaseError, PermissionError, NotADirectoryError) as error:
        raise InputError(
            f"Cannot use the feature cache {path} ({error}). "
            "Delete it, or set CMBRL_CACHE to another folder."
        ) from None
