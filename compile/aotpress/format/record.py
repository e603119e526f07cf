"""What the records of a manifest share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, StringConstraints

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,95}"
Name = Annotated[str, StringConstraints(pattern=f"^{NAME_PATTERN}$")]
"""One path component that cannot leave its folder."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)
