"""The options of each request, as the command line and every client send them."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from vessel_tumor.errors import Refusal

LONGEST_RUN_MINUTES = 7 * 24 * 60
PlainHttp = bool | Literal["localhost"]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore", coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _chosen_entry(cls, value: Any) -> Any:
        # OHIF sends a drop-down as its whole list, with the choice first.
        return value[0] if isinstance(value, list) and value else value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise Refusal(f"Bad option. {'; '.join(faults)}. The options are: {', '.join(cls.model_fields)}.") from None


class InferOptions(Options):
    version: str = "served"
    device: str = "auto"
    # The sequence whose grid the mask should lie on.
    sequence: str = ""
    # Which DICOM series the sequences are, such as "flair=7,t1=none".
    series: str = ""


class TrainOptions(Options):
    # A misspelt option would waste a whole run.
    model_config = ConfigDict(extra="forbid")

    minutes: float = Field(default=10.0, gt=0, le=LONGEST_RUN_MINUTES)
    start_from: Literal["served", "starter", "scratch"] = "served"
    recipe: Literal["default", "paper"] = "default"
    device: str = "auto"
    seed: int = Field(default=0, ge=0, lt=2**32)
    processes: int = Field(default=1, ge=1)
    # Train on labels that look like slips too, as if a reviewer had approved them.
    trust_labels: bool = False


class PickOptions(Options):
    model: str = "any"
    sequence: str = ""
    # Reopen this case, labelled or not, in place of picking one.
    case: str = ""
    client_id: str = ""
    # Give up the case that is reserved for this client, and take another.
    skip: bool = False
    # Give a left-handed scan with its slices reversed, so that every version of Slicer counts them alike.
    right_handed: bool = False
    # End the id in a ticket, with which the scan can be downloaded without the token.
    download_ticket: bool = False


class ServerOptions(Options):
    model_config = ConfigDict(extra="forbid")

    workspace: str = ""
    starters: str = ""
    auto_train: bool = True
    quiet_minutes: float = Field(default=5.0, gt=0, le=LONGEST_RUN_MINUTES)
    train_minutes: float = Field(default=TrainOptions().minutes, gt=0, le=LONGEST_RUN_MINUTES)
    reserve_minutes: float = Field(default=240.0, gt=0, le=LONGEST_RUN_MINUTES)
    draft_ahead: bool = True
    # Whether each study that the archive gains is segmented and its result sent there, once it has not grown so long.
    auto_send: bool = False
    send_minutes: float = Field(default=15.0, gt=0, le=LONGEST_RUN_MINUTES)
    # Whether other machines may sign in without TLS. "localhost" is for a container: only if they ask for that name.
    plain_http: PlainHttp = False
