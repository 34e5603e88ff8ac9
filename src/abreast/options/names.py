"""Short names for models on the Hub."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_NAMES = {
    "gemma2": "google/gemma-2-2b-it",
    "gemma3": "google/gemma-3-4b-it",
    "gpt2": "openai-community/gpt2",
    "llama2": "meta-llama/Llama-2-7b-chat-hf",
    "llama3": "meta-llama/Llama-3.1-8B-Instruct",
    "pythia": "EleutherAI/pythia-1.4b",
    "qwen2": "Qwen/Qwen2-7B-Instruct",
    "qwen2.5": "Qwen/Qwen2.5-7B-Instruct",
    "qwen3": "Qwen/Qwen3-8B",
    "smollm2": DEFAULT_MODEL,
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
