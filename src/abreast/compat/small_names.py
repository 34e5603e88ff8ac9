"""Aliases and one-line functions that vLLM programs import."""

import enum
import uuid
from collections.abc import Sequence

from abreast.api.prompts import Prompt
from abreast.api.structured import StructuredOutputsParams

GuidedDecodingParams = StructuredOutputsParams
PromptType = Prompt


class RequestOutputKind(str, enum.Enum):
    """Each equals the string that ``SamplingParams.output_kind`` holds."""

    CUMULATIVE = "cumulative"
    DELTA = "delta"
    FINAL_ONLY = "final_only"


def random_uuid() -> str:
    return uuid.uuid4().hex


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *(["..."] if len(embeds) > 4 else [])]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
