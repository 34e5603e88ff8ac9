"""Short names for models on the Hub."""

import os

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_NAMES = {
    "chatglm2": "zai-org/chatglm2-6b",
    "chatglm3": "zai-org/chatglm3-6b",
    "command-r": "CohereLabs/c4ai-command-r-08-2024",
    "command-r7b": "CohereLabs/c4ai-command-r7b-12-2024",
    "deepseek-r1": "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B",
    "deepseek-v2": "deepseek-ai/DeepSeek-V2-Lite-Chat",
    "deepseek-v3": "deepseek-ai/DeepSeek-V3.1",
    "gemma2": "google/gemma-2-2b-it",
    "gemma3": "google/gemma-3-4b-it",
    "gemma4": "google/gemma-4-E2B-it",
    "gemma4-moe": "google/gemma-4-26B-A4B-it",
    "glm4": "zai-org/GLM-4-9B-0414",
    "glm4.5": "zai-org/GLM-4.5-Air",
    "glm4.7-flash": "zai-org/GLM-4.7-Flash",
    "gpt-oss": "openai/gpt-oss-20b",
    "gpt2": "openai-community/gpt2",
    "granite3": "ibm-granite/granite-3.3-8b-instruct",
    "granite4": "ibm-granite/granite-4.0-h-tiny",
    "kimi-k2": "moonshotai/Kimi-K2-Instruct-0905",
    "lfm2": "LiquidAI/LFM2-1.2B",
    "llama2": "meta-llama/Llama-2-7b-chat-hf",
    "llama3": "meta-llama/Llama-3.1-8B-Instruct",
    "minicpm3": "openbmb/MiniCPM3-4B",
    "minicpm4": "openbmb/MiniCPM4-8B",
    "minimax-m2": "MiniMaxAI/MiniMax-M2",
    "ministral3": "mistralai/Ministral-3-8B-Instruct-2512",
    "mistral-small": "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    "nemotron3": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "olmo2": "allenai/OLMo-2-1124-7B-Instruct",
    "olmo3": "allenai/Olmo-3-7B-Instruct",
    "phi3": "microsoft/Phi-3.5-mini-instruct",
    "phi4": "microsoft/phi-4",
    "phi4-mini": "microsoft/Phi-4-mini-instruct",
    "pythia": "EleutherAI/pythia-1.4b",
    "qwen2": "Qwen/Qwen2-7B-Instruct",
    "qwen2-moe": "Qwen/Qwen1.5-MoE-A2.7B-Chat",
    "qwen2.5": "Qwen/Qwen2.5-7B-Instruct",
    "qwen3": "Qwen/Qwen3-8B",
    "qwen3-next": "Qwen/Qwen3-Next-80B-A3B-Instruct",
    "qwen3.5": "Qwen/Qwen3.5-4B",
    "qwen3.5-moe": "Qwen/Qwen3.5-35B-A3B",
    "rwkv": "RWKV/rwkv-raven-1b5",
    "smollm2": DEFAULT_MODEL,
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
}
REFUSED = {
    "chatglm": (
        "ChatGLM-6B of the first generation, which is not supported: it has two positions for each token, and reads "
        "its prompt in both directions. Use chatglm2, chatglm3 or glm4."
    ),
    "pangualpha": (
        "PanGu-\u03b1, which is not supported: its last layer takes its queries from a table of positions. "
        "For Chinese, use qwen3.5 or glm4."
    ),
}
"""Models that people ask for by these names of JittorLLMs', and why each does not run."""


def full_name(name: str) -> str:
    """The same for every way to name one model."""
    path = os.path.expanduser(name)
    is_local = os.path.isdir(path) or (os.path.exists(path) and name.lower() not in SHORT_NAMES)
    return os.path.realpath(path) if is_local else SHORT_NAMES.get(name.lower(), name).lower()
