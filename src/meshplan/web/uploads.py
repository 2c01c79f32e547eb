"""A file that was given to the page."""

from typing import Annotated

from pydantic import Base64Bytes, Field

from meshplan.readers.text import decode
from meshplan.spec.base import Value


class Upload(Value):
    """Its own bytes, never a path. Its name is only for messages and for telling its format."""

    name: Annotated[str, Field(max_length=255)]
    data: Base64Bytes

    @property
    def text(self) -> str:
        return decode(self.data, self.name)
