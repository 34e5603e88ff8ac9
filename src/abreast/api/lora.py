"""How a request names a LoRA adapter. The fields are vLLM's."""

import os
from dataclasses import dataclass

from abreast.core.errors import RequestError
from abreast.options.foreign import foreign_keywords
from abreast.options.kinds import INTEGER, PATH, TEXT


@foreign_keywords
@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by the contents of its files, which are read again if they have changed.

    So the name and the id are only labels, and ``load_inplace`` changes nothing.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT saved, or its Hub id."""
    lora_local_path: str | None = None
    """The older name of ``lora_path``."""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        TEXT.check("lora_name", self.lora_name, RequestError)
        INTEGER.check("lora_int_id", self.lora_int_id, RequestError)
        path = PATH.check("lora_path", self.lora_path or self.lora_local_path or "", RequestError)
        object.__setattr__(self, "lora_path", path)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
