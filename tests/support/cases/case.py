"""A row of the table of families."""

from collections.abc import Callable
from typing import NamedTuple

from support.checkpoints import write_checkpoint


class Case(NamedTuple):
    family: str
    """The model_type that transformers builds, and is the oracle for."""
    settings: dict
    """Keywords of ``write_checkpoint``."""
    publish: Callable | None = None
    """Rewrites the folder once the oracle has read it, into a layout that transformers does not write or read."""
    published_type: str | None = None
    """The model_type after that, if it is another."""
    round_cache: Callable | None = None
    """Makes the oracle's model round to float16 what the cpu backend caches, if that is not its keys and values."""
    other_ops: bool = False
    """Its program has ops that the first case of its family's file lacks, so it gets every check, as that one does."""

    @property
    def model_type(self):
        return self.published_type or self.family

    def write(self, folder):
        """As transformers saves it."""
        return write_checkpoint(folder, self.family, **self.settings)

    def write_published(self, folder):
        self.write(folder)
        if self.publish:
            self.publish(folder)
        return folder
