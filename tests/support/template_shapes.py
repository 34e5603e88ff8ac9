"""Chat templates in the shapes of published ones, each with what its model would say for one call."""

_FRAME = """
{%- if tools %}[tools]{{ tools | tojson }}<eot>{% endif %}
{%- for m in messages %}CHECK[{{ m.role }}]
{%- if m.role == 'tool' %}{{ m.tool_call_id }} {{ m.content }}{% elif m.role != 'assistant' %}{{ m.content }}
{%- else %}TURN{% endif %}<eot>{% endfor %}{% if add_generation_prompt %}[assistant]OPEN{% endif %}"""
_THINK = "{% if m.reasoning_content %}<think>{{ '\\n' + m.reasoning_content + '\\n' }}</think>{{ '\\n\\n' }}{% endif %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_JSON = "{{ f.arguments | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _JSON + "}"
_PYTHON = "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson if v is string else v }}"
_PYTHON += "{{ '' if loop.last else ', ' }}{% endfor %})"
_GEMMA = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_NINE = """{% for c in m.tool_calls or [] if c.id | length != 9 %}{{ raise_exception('Ids have nine.') }}{% endfor %}
{%- if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('Ids have nine.') }}{% endif %}
{%- if m.role == 'user' and not loop.first and (loop.previtem.role == 'tool' or loop.previtem.tool_calls) %}
{{- raise_exception('Roles alternate.') }}{% endif %}
{%- if m.role == 'assistant' and not (m.content or m.tool_calls) %}{{ raise_exception('It is empty.') }}{% endif %}"""
_ONE_CALL = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('One call.') }}{% endif %}"
_PARTS = """{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}
{{- '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"""
_HARMONY = """{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('Not both.') }}{% endif %}
{%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}{{ ' to=functions.' + f.name }}
{{- '<|channel|>commentary json<|message|>' + f.arguments | tojson }}<|call|>
{%- else %}<|channel|>final<|message|>{{ m.content }}{% endif %}"""


def _calls(call, between="", before="", after=""):
    each = f"{{% set f = c.function %}}{call}{{{{ '' if loop.last else {between!r} }}}}"
    return f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{each}{{% endfor %}}{after}{{% endif %}}"


def _pairs(pair):
    return "{% for k, v in f.arguments.items() %}" + pair.replace("VALUE", _VALUE) + "{% endfor %}"


def template(calls, thought=_THINK, text="{{ m.content }}", check="", opened="", macros=""):
    turn = thought + text + calls
    return macros + _FRAME.replace("CHECK", check).replace("TURN", turn).replace("OPEN", opened)


_XML = "<tool_call>\n<function={{ f.name }}>{{ '\\n' }}" + _pairs("<parameter={{ k }}>\nVALUE\n</parameter>{{ '\\n' }}")
_DSML = _pairs('<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">VALUE</｜DSML｜parameter>')
_COHERE = '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ f.name }}", "parameters": ' + _JSON + "}"
_CALL = (
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```<｜tool▁call▁end｜>"
)
SHAPES = {
    "hermes": (
        template(_calls(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")),
        '<tool_call>\n{"name": "find", "arguments": {"agent": "007", "count": 7}}\n</tool_call>',
    ),
    "qwen3.5": (
        template(
            _calls(_XML + "</function>\n</tool_call>", "\n"),
            "<think>\n{{ m.reasoning_content or '' }}\n</think>{{ '\\n\\n' }}",
            opened="<think>{{ '\\n' }}",
        ),
        "</think>\n\n<tool_call>\n<function=find>\n<parameter=agent>\n007\n</parameter>\n<parameter=count>\n7\n"
        "</parameter>\n</function>\n</tool_call>",
    ),
    "gemma4": (
        template(
            _calls("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
            "{% if m.reasoning and m.tool_calls %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
            macros=_GEMMA,
        ),
        '<|tool_call>call:find{agent:<|"|>007<|"|>,count:7}<tool_call|>',
    ),
    "gpt-oss": (
        template("", _HARMONY, ""),
        '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"agent": "007", "count": 7}',
    ),
    "deepseek_v3": (
        template(_calls(_CALL, "\n", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")),
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n```json\n"
        '{"agent": "007", "count": 7}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    ),
    "deepseek_r1": (
        template(_calls(_CALL, "\n", "<｜tool▁calls▁begin｜>", "{{ '<｜tool▁calls▁end｜>' if m.tool_calls[1:] }}")),
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n```json\n"
        '{"agent": "007", "count": 7}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    ),
    "dsml": (
        template(
            _calls(
                f'<｜DSML｜invoke name="{{{{ f.name }}}}">{_DSML}</｜DSML｜invoke>', "", "<｜DSML｜c>", "</｜DSML｜c>"
            )
        ),
        '<｜DSML｜c><｜DSML｜invoke name="find"><｜DSML｜parameter name="agent" string="true">007</｜DSML｜parameter>'
        '<｜DSML｜parameter name="count" string="false">7</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜c>',
    ),
    "kimi_k2": (
        template(_calls(f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>")),
        '<|tool_call_begin|>functions.find:3<|tool_call_argument_begin|>{"agent": "007", "count": 7}<|tool_call_end|>',
    ),
    "glm": (
        template(_calls("<tool_call>{{ f.name }}" + _pairs("<k>{{ k }}</k><v>VALUE</v>") + "</tool_call>")),
        "<tool_call>find<k>agent</k><v>007</v><k>count</k><v>7</v></tool_call>",
    ),
    "mistral": (
        template(_calls(f"[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{_JSON}"), "", _PARTS, _NINE),
        '[TOOL_CALLS]find[ARGS]{"agent": "007", "count": 7}',
    ),
    "llama3": (
        template(
            _calls(_OBJECT.replace('"arguments"', '"parameters"')),
            "",
            "{{ '' if m.tool_calls else m.content }}",
            _ONE_CALL,
        ),
        '{"name": "find", "parameters": {"agent": "007", "count": 7}}',
    ),
    "olmo3": (
        template(_calls(_PYTHON, "\n", "<function_calls>", "</function_calls>")),
        '<function_calls>find(agent="007", count=7)</function_calls>',
    ),
    "cohere": (
        template(
            _calls(_COHERE, ",\n", "<|START_ACTION|>[", "]<|END_ACTION|>"),
            "{% if m.tool_calls %}<|START_THINKING|>{{ m.tool_plan }}<|END_THINKING|>{% endif %}",
            "{% if not m.tool_calls %}<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|>{% endif %}",
        ),
        '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "find", "parameters": {"agent": "007", "count": 7}}]'
        "<|END_ACTION|>",
    ),
    "unknown": (
        template(
            _calls(
                "<use tool='{{ f.name }}'>" + _pairs("<with key='{{ k }}'>VALUE</with>") + "</use>",
                "",
                "<acts>",
                "</acts>",
            ),
            "{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}",
        ),
        "<acts><use tool='find'><with key='agent'>007</with><with key='count'>7</with></use></acts>",
    ),
}
