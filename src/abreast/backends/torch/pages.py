"""Pages as bytes on a torch device. A copy waits its turn in the stream that runs the steps."""

from typing import Any

import torch

from abreast.backends.pages import PageBytes
from abreast.core.step import Array


class TorchPageBytes(PageBytes):
    def _shaped(self, data: Array, like: Any) -> Any:
        return torch.from_numpy(data).view(like.dtype).view(like.shape)

    @torch.inference_mode()
    def _copy(self, target: Any, source: Any) -> None:
        target.copy_(source)
