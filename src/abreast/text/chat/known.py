"""Formats by name, as vLLM calls its parsers. They serve where a chat template does not show its own."""

from abreast.text.chat.formats import PYTHON, THINK, CallFormat, Literals, Markers, ReplyFormat, Tags

_OBJECT = Markers('{"name": "$name", "arguments": ', "}")


def _each(opener: str, closer: str, arguments: Literals | Tags, between: str = "") -> CallFormat:
    return CallFormat(opener, closer + between + opener, closer, arguments)


def _wrapped(around: Markers, opener: str, closer: str, arguments: Literals | Tags, between: str = "") -> CallFormat:
    return CallFormat(around.opener + opener, closer + between + opener, closer + around.closer, arguments)


def _objects(opener: str, closer: str) -> CallFormat:
    return CallFormat(opener, f"{closer}\n{opener}", closer, envelope=_OBJECT)


def _list(opener: str, closer: str = "", envelope: Markers = _OBJECT) -> CallFormat:
    return CallFormat(f"{opener}[", ", ", f"]{closer}", envelope=envelope)


def _python(opener: str, closer: str, between: str = ", ") -> CallFormat:
    return CallFormat(f"{opener}$name", f"{between}$name", closer, PYTHON)


def _dsml(block: str) -> CallFormat:
    types = (("string", "true"), *((it, "false") for it in ("number", "boolean", "null", "array", "object")))
    tags = Tags('<｜DSML｜parameter name="$key" string="$type">', "</｜DSML｜parameter>\n", types)
    around = Markers(f"<｜DSML｜{block}>\n", f"</｜DSML｜{block}>")
    return _wrapped(around, '<｜DSML｜invoke name="$name">\n', "</｜DSML｜invoke>\n", tags)


def _harmony(*headers: str) -> tuple[CallFormat, ...]:
    types = " <|constrain|>json", " json", " code", ""
    return tuple(CallFormat(f"{header}{it}<|message|>", None, "") for header in headers for it in types)


HERMES = _objects("<tool_call>\n", "\n</tool_call>")
CDATA = Markers("<![CDATA[", "]]>")
_DEEPSEEK = Markers("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_CALL, _END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_XML = Tags("<parameter=$key>\n", "\n</parameter>\n")
_GLM = Tags("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n")
_GLM_ON_ONE_LINE = Tags("<arg_key>$key</arg_key><arg_value>", "</arg_value>")
_COHERE = Markers('{"tool_call_id": "$index", "tool_name": "$name", "parameters": ', "}")
_KIMI = Markers("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
_KIMI_CALL = "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>"
_MINIMAX = Markers("<minimax:tool_call>\n", "</minimax:tool_call>"), '<invoke name="$name">\n', "</invoke>\n"

CALLS: dict[str, tuple[CallFormat, ...]] = {
    "hermes": (HERMES,),
    "llama3_json": (CallFormat("", "; ", "", envelope=Markers('{"name": "$name", "parameters": ', "}")),),
    "pythonic": (_python("[", "]"), _python("<|python_start|>[", "]<|python_end|>")),
    "lfm2": (_python("<|tool_call_start|>[", "]<|tool_call_end|>"),),
    "olmo3": (_python("<function_calls>", "</function_calls>", "\n"),),
    "granite": (_list("<|tool_call|>"), _list("<tool_call>")),
    "phi4_mini_json": (_list("<|tool_call|>", "<|/tool_call|>"), _list("functools"), _list("")),
    "jamba": (_list("<tool_calls>", "</tool_calls>"),),
    "xlam": (_list(""), _list("[TOOL_CALLS]"), _list("<tool_call>", "</tool_call>")),
    "internlm": (_objects("<|action_start|><|plugin|>\n", "<|action_end|>"),),
    "longcat": (_objects("<longcat_tool_call>\n", "\n</longcat_tool_call>"),),
    "mistral": (
        _each("[TOOL_CALLS]$name[ARGS]", "", Literals()),
        _each("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "", Literals()),
        _list("[TOOL_CALLS]"),
    ),
    "cohere_command3": (_list("<|START_ACTION|>", "<|END_ACTION|>", _COHERE),),
    "openai": _harmony(
        "<|channel|>commentary to=functions.$name",
        "<|channel|>analysis to=functions.$name",
        "<|channel|>commentary to=functions.$name<|channel|>commentary",
        " to=functions.$name<|channel|>commentary",
        " to=functions.$name<|channel|>analysis",
    ),
    "gemma4": (_each("<|tool_call>call:$name", "<tool_call|>", Literals(quote='<|"|>', sorts_keys=True)),),
    "functiongemma": (_each("<start_function_call>call:$name", "<end_function_call>", Literals(quote="<escape>")),),
    "qwen3_xml": (
        _each("<tool_call>\n<function=$name>\n", "</function>\n</tool_call>", _XML, "\n"),
        _each("<function=$name>\n", "</function>\n</tool_call>", _XML, "\n"),  # Qwen3-Coder often leaves out that tag
    ),
    "glm4": (CallFormat("$name\n", None, ""),),
    "glm45": (_each("<tool_call>$name\n", "</tool_call>", _GLM, "\n"),),
    "glm47": (_each("<tool_call>$name", "</tool_call>", _GLM_ON_ONE_LINE),),
    "deepseek_v3": (
        _wrapped(_DEEPSEEK, f"{_CALL}function<｜tool▁sep｜>$name\n```json\n", f"\n```{_END}", Literals(), "\n"),
    ),
    "deepseek_v31": (_wrapped(_DEEPSEEK, f"{_CALL}$name<｜tool▁sep｜>", _END, Literals()),),
    "deepseek_v32": (_dsml("function_calls"),),
    "deepseek_v4": (_dsml("tool_calls"),),
    "kimi_k2": (_wrapped(_KIMI, _KIMI_CALL, "<|tool_call_end|>", Literals()),),
    "minimax_m2": (_wrapped(*_MINIMAX, Tags('<parameter name="$key">', "</parameter>\n")),),
    "minicpm5": (_each('<function name="$name">', "</function>", Tags('<param name="$key">', "</param>", (), CDATA)),),
}
CALL_ALIASES = {
    **dict.fromkeys(("granite4", "ernie45"), "hermes"),
    **dict.fromkeys(("qwen3_coder", "step3p5", "mimo"), "qwen3_xml"),
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "cohere_command4": "cohere_command3",
    "hunyuan_a13b": "jamba",
    "poolside_v1": "glm47",
    # Their models' templates show the format.
    **dict.fromkeys(("apertus", "gigachat3", "granite-20b-fc", "hy_v3", "inkling", "kimi_k3", "minimax"), "auto"),
    **dict.fromkeys(("minimax_m3", "seed_oss", "solar_open2", "step3"), "auto"),
}
SIGNS = {
    "<|channel|>": "openai",
    "<|tool_call_argument_begin|>": "kimi_k2",
    "<|tool_call_start|>": "lfm2",
    "<|tool_list_start|>": "lfm2",
    "List of tools: [": "lfm2",
    "<function_calls>": "olmo3",
    "<|/tool|>": "phi4_mini_json",
    "<|tool_call|>": "granite",
    "[TOOL_CALLS]": "mistral",
    "<|START_ACTION|>": "cohere_command3",
    "<｜tool▁calls▁begin｜>": "deepseek_v3",
    "<arg_key>": "glm45",
    "<function=": "qwen3_xml",
    "<tool_call>": "hermes",
    "<|observation|>": "glm4",
    "ipython": "llama3_json",
}
"""For a template that renders no call: the first of these in its text gives the format."""

_START = "<|start|>assistant"
HARMONY = ReplyFormat(
    Markers("<|channel|>analysis<|message|>", "<|end|>"),
    _START,
    Markers("<|channel|>final<|message|>"),
    ignored=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>$id<|message|>", "<|end|>", "<|call|>"),
)
"""gpt-oss writes its channels in more ways than its template does."""
REASONING = {
    "think": ReplyFormat(THINK),
    "openai_gptoss": HARMONY,
    "gemma4": ReplyFormat(Markers("<|channel>thought", "<channel|>")),
    "mistral": ReplyFormat(Markers("[THINK]", "[/THINK]")),
    "seed_oss": ReplyFormat(Markers("<seed:think>", "</seed:think>")),
    "cohere_command3": ReplyFormat(
        Markers("<|START_THINKING|>", "<|END_THINKING|>"), text=Markers("<|START_RESPONSE|>", "<|END_RESPONSE|>")
    ),
}
REASONING_ALIASES = dict.fromkeys(
    (
        *("auto", "deepseek-r1", "deepseek_r1", "deepseek_v3", "deepseek_v4", "cohere_command4", "ernie45", "glm45"),
        *("glm47", "granite", "holo2", "hunyuan_a13b", "hy_v3", "inkling", "kimi_k2", "kimi_k3", "mimo", "minimax_m2"),
        *("minimax_m2_append_think", "minimax_m3", "nemotron_v3", "olmo3", "poolside_v1", "qwen3", "solar_open2"),
        *("step3", "step3p5"),
    ),
    "think",
)
"""``think`` takes the markers that the template shows, and ``<think>`` if it shows none."""
