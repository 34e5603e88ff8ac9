"""What a benchmark times: this engine, or transformers.

``run`` samples at temperature 1, ignores the end of sequence, and returns the number of output tokens.
"""

from collections.abc import Sequence
from typing import Any

from abreast.api.beam_params import BeamSearchParams
from abreast.api.sampling_params import SamplingParams
from abreast.bench.workloads import Job
from abreast.core.errors import BackendError, ConfigError, one_line
from abreast.core.notices import progress
from abreast.engine import calls
from abreast.engine.replicas import start_engine
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model


class OwnEngine:
    """Goes through the same calls as ``LLM.generate``."""

    def __init__(self, config: EngineConfig, choices: int, detokenize: bool, beams: bool) -> None:
        self._engine, self._search = start_engine(config), BeamSearchParams(choices, 1) if beams else None
        self._options: dict[str, Any] = {"n": choices, "ignore_eos": True, "detokenize": detokenize}
        self.model, self.context = self._engine.model, self._engine.plan.limits.context

    def run(self, jobs: Sequence[Job], show_progress: bool) -> int:
        params = [SamplingParams(max_tokens=job.output_length, **self._options) for job in jobs]
        requests, compact = calls.prepare(self._engine, [job.prompt for job in jobs], params, search=self._search)
        outputs = calls.run_all(self._engine, requests, compact, show_progress)
        return sum(len(choice.token_ids) for output in outputs for choice in output.outputs)


class Transformers:
    """Static batches, padded on the left. Each runs to its longest reply, and the surplus is not counted."""

    def __init__(self, config: EngineConfig, choices: int, batch_size: int) -> None:
        try:
            import torch
            import transformers
        except (ImportError, OSError) as error:
            raise BackendError(
                f"--backend hf needs torch and transformers ({one_line(error)}). Run `pip install torch transformers`."
            ) from None
        if config.load_format == "dummy" or config.hf_overrides or config.quantization in ("int8", "int4"):
            raise ConfigError(
                "--backend hf runs the checkpoint as it is. Leave out --load-format, --hf-overrides and --quantization."
            )
        if config.world_size * config.data_parallel_size > 1 or config.distributed_executor_backend == "ray":
            raise ConfigError("--backend hf runs in one process. Leave out --tensor-parallel-size, -pp, -dp and Ray.")
        self.model = open_model(config)
        if self.model.adapters.default:
            raise ConfigError("--backend hf runs no adapter. Give the base as the model, and leave out --lora-path.")
        self.context = min(self.model.program.context, config.max_model_len or self.model.program.context)
        self._choices, self._batch_size = choices, batch_size
        if config.num_threads:
            torch.set_num_threads(config.num_threads)
        device = config.device if config.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        dtype = config.dtype if config.dtype != "auto" or device != "cpu" else "float32"
        self._network = transformers.AutoModelForCausalLM.from_pretrained(self.model.folder, dtype=dtype).to(device)
        self._network.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)

    def run(self, jobs: Sequence[Job], show_progress: bool) -> int:
        import torch

        with progress("prompts", len(jobs), show=show_progress, delay=2, unit="") as bar:
            for batch in self._batches(jobs):
                width, reply = max(len(job.prompt) for job in batch), max(job.output_length for job in batch)
                rows = [[-1] * (width - len(job.prompt)) + job.prompt for job in batch]
                ids = torch.tensor(rows, device=self._network.device)
                self._network.generate(
                    input_ids=ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    num_return_sequences=self._choices,
                    min_new_tokens=reply,
                    max_new_tokens=reply,
                ).cpu()
                bar.update(len(batch))
        return self._choices * sum(job.output_length for job in jobs)

    def _batches(self, jobs: Sequence[Job]) -> list[list[Job]]:
        batches: list[list[Job]] = [[]]
        for job in jobs:
            grown = [*batches[-1], job]
            span = max(len(each.prompt) for each in grown) + max(each.output_length for each in grown)
            if len(grown) > self._batch_size or span > self.context:
                batches.append([])
            batches[-1].append(job)
        return batches


BenchEngine = OwnEngine | Transformers
