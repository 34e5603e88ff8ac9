"""The table of families: tiny random checkpoints, each of which is held to transformers and to the same bits."""

from support.cases import dense, experts, gpt_oss, latent, recurrent

CASES = dense.CASES | experts.CASES | gpt_oss.CASES | latent.CASES | recurrent.CASES
LEADING = {case.model_type: case for case in reversed(CASES.values())}
"""The first case of each model_type."""
