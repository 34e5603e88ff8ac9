"""A format is read off its template, enforced in its own syntax, and taken back on the next turn."""

import json
from array import array

import jsonschema
import pytest

from abreast import SamplingParams
from abreast.core.errors import RequestError
from abreast.text import grammar
from abreast.text.chat.shape import ThinkBlock
from abreast.text.grammar_source import source_of
from abreast.text.grammar_trial import Trial
from abreast.text.schemas import simplified

from support import templates
from support.checkpoints import TEMPLATE
from support.template_shapes import SHAPES
from support.templates import QUESTION, Model, assistant, calls_of, parse

LOOSE = {"type": "object", "properties": {"agent": {"type": "string"}, "count": {"type": "integer"}}}
FOUND = [("find", {"agent": "007", "count": 7})]


@pytest.fixture(autouse=True)
def no_child_processes(monkeypatch):
    """Other tests cover the trial, which takes far longer than all else here."""
    monkeypatch.setattr(grammar, "try_grammar", lambda key: Trial(source_of(json.loads(key))))


def tool(parameters, name="find", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@pytest.mark.parametrize("tags", [True, False], ids=["as tokens", "as text"])
@pytest.mark.parametrize("name", SHAPES)
def test_calls_are_read_sent_back_and_enforced(name, tags):
    template, said = SHAPES[name]
    model = Model(template, tags)
    if tags:
        templates.check_reading(model, step=7)
        templates.check_sending_back(model)
    templates.check_enforcing(model)
    for choice, strict in (("required", False), ("auto", True)):
        params, shape = model.shape(tools=[tool(LOOSE, strict=strict)], tool_choice=choice)
        assert calls_of(parse(shape, said)) == FOUND and model.accepts(params, shape, said)
        assert not model.accepts(params, shape, said.replace("007", "00").replace("7", "true"))
        text = "</think>\n\n" * (shape.start != "reply") + shape.form.text.opener + "[1] < {2}"
        assert model.accepts(params, shape, text) == strict


@pytest.mark.parametrize("name", SHAPES)
def test_with_a_response_format_it_may_answer_or_call(name):
    template, said = SHAPES[name]
    model, schema = Model(template), {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
    params, shape = model.shape(SamplingParams(structured_outputs={"json": schema}), tools=[tool(LOOSE)])
    lead = "</think>\n\n" * (shape.start != "reply") + shape.form.text.opener
    assert model.accepts(params, shape, said) and calls_of(parse(shape, said)) == FOUND
    assert model.accepts(params, shape, lead + '{"n": 1}') and parse(shape, lead + '{"n": 1}').text == '{"n": 1}'
    assert not model.accepts(params, shape, lead + '{"n": 2}')


NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
NODE["additionalProperties"] = False
VALUES = [
    {"type": "string", "format": "date-time"},
    {"type": "string", "pattern": r"^\d{2}/[ab]$"},
    {"type": "string", "minLength": 2, "maxLength": 3, "format": "colour"},
    {"enum": ["a", 2, None, [1]]},
    {"allOf": [{"type": "number"}, {"type": "integer", "minimum": -3, "maximum": 3}]},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False},
    {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3, "uniqueItems": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "propertyNames": {"type": "string"}},
    {"$ref": "#/$defs/node"},
]


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "gemma4", "olmo3"])
def test_random_calls_satisfy_each_kind_of_schema(name):
    model, properties = Model(SHAPES[name][0]), {f"p{index}": it for index, it in enumerate(VALUES)}
    schema = {
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
        "$defs": {"node": NODE},
    }
    params, shape = model.shape(tools=[tool(schema)], tool_choice="required", parallel_tool_calls=False)
    for seed in range(4):
        ((_, arguments),) = calls_of(parse(shape, [model.sample(params, shape, seed)]))
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    "idle",
    [
        *({"propertyNames": it} for it in (True, {}, {"type": "string"}, {"type": "string", "minLength": 0})),
        *({key: it} for key, it in (("uniqueItems", False), ("minProperties", 0), ("not", False), ("format", "path"))),
        *({key: {}} for key in ("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties")),
        *({key: {"required": ["a"]}} for key in ("if", "then", "else")),
        {"contains": {"const": 1}, "minContains": 0},
        {"type": "string", "uniqueItems": True},
    ],
    ids=str,
)
def test_a_keyword_that_constrains_nothing_is_dropped(idle):
    kept = {"type": "string"} if "type" in idle else {}
    assert simplified({"properties": {"not": idle}, "default": idle}) == {"properties": {"not": kept}, "default": idle}


@pytest.mark.parametrize("name", ["hermes", "gemma4"])
@pytest.mark.parametrize(
    "bad", [{"type": "array", "uniqueItems": True}, {"$ref": "#/nowhere"}, {"type": 7}, {"enum": []}]
)
def test_a_refusal_names_the_tool(name, bad):
    tools = [
        tool(LOOSE, "one"),
        tool(LOOSE, "two"),
        tool({"properties": {"a": bad}, "required": ["a"]}, "bad"),
        tool({}),
    ]
    with pytest.raises(RequestError, match=r"tools\[2\], 'bad', has a schema that cannot be enforced: (?!.*start:)"):
        Model(SHAPES[name][0]).shape(tools=tools, tool_choice="required")


def test_kimi_and_mistral_get_their_own_ids_whatever_the_client_sent():
    messages = [*QUESTION, message := assistant(templates.CALLS), *templates.results(message)]
    assert "[tool]functions.find_time:1 Result1" in Model(SHAPES["kimi_k2"][0]).prompt(messages)
    assert len(Model(SHAPES["mistral"][0]).shape()[1].new_id()) == 9


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (
            TEMPLATE,
            '[assistant]<tool_call>\n{"name": "find_time", "arguments": {}}\n</tool_call><eot>[user]<tool_response>',
        ),
        ("List of tools: [{{ tools | tojson }}]" + TEMPLATE, "<|tool_call_start|>[find_time()]<|tool_call_end|>"),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + TEMPLATE,
            "[user]You can call",
        ),
        ("{% if messages[0].tools %}<|tool|>{{ '' + messages[0].tools }}<|/tool|>{% endif %}" + TEMPLATE, "<|tool|>[{"),
        (
            "{% for t in tools %}{{ '' + t.function.description }}{{ t.function.name }}{% endfor %}<tool_call>"
            + TEMPLATE,
            "Finds.findfind_time",
        ),
    ],
)
def test_what_a_template_does_not_show_is_written_as_text(template, shown):
    message = assistant(templates.CALLS[1:])
    assert shown in Model(template).prompt([*QUESTION, message, *templates.results(message)])


@pytest.mark.parametrize(
    ("name", "last", "ending", "start"),
    [
        ("hermes", {"content": "<think>Let me"}, "<think>Let me", "mid-reasoning"),
        ("hermes", {"content": "<think>a</think>So"}, "So", "mid-text"),
        ("qwen3.5", {"content": "<think>\nLet me"}, "[assistant]<think>\nLet me", "mid-reasoning"),
        ("gpt-oss", {"content": "So"}, "final<|message|>So", "mid-text"),
    ],
)
def test_a_continued_message_goes_on_where_it_was(name, last, ending, start):
    model = Model(SHAPES[name][0])
    fields = {"continue_final_message": True, "add_generation_prompt": False, "tools": None}
    fields["messages"] = [*QUESTION, {"role": "assistant", **last}]
    params, shape = model.shape(SamplingParams(structured_outputs={"choice": ["yes"]}), **fields)
    assert model.prompt(**fields).endswith(ending) and model.chats.prompt(model.chat(**fields))[1] == start
    said = " see.</think>\n\nyes" if start == "mid-reasoning" else "yes"
    assert model.accepts(params, shape, said) and not model.accepts(params, shape, said.replace("yes", "no"))
    assert (parse(shape, said).reasoning, parse(shape, said).text) == (" see." * (start == "mid-reasoning"), "yes")


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("name", ["hermes", "gpt-oss", "gemma4"])
def test_the_budget_closes_the_reasoning_and_the_grammar_follows(name, tags):
    model = Model(SHAPES[name][0], tags)
    asked = SamplingParams(structured_outputs={"choice": ["yes"]}, thinking_token_budget=3, max_tokens=None)
    params, shape = model.shape(asked, tools=None)
    guide, reply = model.guide(params, shape), array("i", model.tokenizer.encode(shape.form.reasoning.opener + "abc"))
    while not guide.complete(reply):
        (token,) = templates._allowed(guide.mask(reply))
        reply.append(token)
    parts = parse(shape, model.text(reply, shape))
    assert (parts.reasoning, parts.text) == ("abc", "yes")


def test_a_caller_that_reads_text_gets_a_think_block_and_can_send_it_back():
    model = Model(SHAPES["gpt-oss"][0])
    rewrite = ThinkBlock(model.shape(tools=None, in_parts=False)[1])
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    text = "".join(rewrite(character, False) for character in said) + rewrite("", True)
    assert text == "<think>\nHm.\n</think>\n\nYes."
    assert said in model.prompt([*QUESTION, {"role": "assistant", "content": text}, *QUESTION], tools=None)


def test_a_parser_name_overrides_the_template_or_adds_spellings():
    said = '[TOOL_CALLS][{"name": "find", "arguments": {"agent": "007", "count": 7}}]'
    for template in (SHAPES["hermes"][0], SHAPES["mistral"][0]):
        assert calls_of(parse(Model(template, tool_parser="mistral").shape()[1], said)) == FOUND
    shape = Model(TEMPLATE, reasoning_parser="mistral").shape()[1]
    assert parse(shape, "[THINK]a[/THINK]b").reasoning == "a"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("gemma4", '<|tool_call>call:find{ask:true,query:<|"|>a<|"|>}<tool_call|>'),
        ("gemma4", "<|tool_call>call:free{城市:1}<tool_call|>"),
        ("olmo3", "<function_calls>find(query='a', ask=true)</function_calls>"),
        ("glm", "<tool_call>find<k>ask</k><v>True</v></tool_call>"),
        ("glm", "<tool_call>free<k>file-path</k><v>a</v></tool_call>"),
    ],
)
def test_the_grammar_allows_what_templates_write(name, said):
    schema = {"properties": {"query": {"type": "string"}, "ask": {"type": "boolean"}}, "required": ["ask"]}
    model = Model(SHAPES[name][0])
    params, shape = model.shape(tools=[tool(schema, strict=True), tool({}, "free")])
    assert model.accepts(params, shape, said) and parse(shape, said).calls[0].is_whole


def test_no_system_message_is_lost():
    template = "{{ messages[0].content if messages[0].role == 'system' }}{# developer #}{{ messages[-1].content }}"
    messages = [{"role": "developer", "content": "a"}, {"role": "system", "content": "b"}, *QUESTION]
    assert Model(template).prompt(messages, tools=None) == "a\n\nbWhere?"


def test_a_template_that_fails_on_a_schema_gets_a_plainer_one():
    each = "{% for p in t.function.parameters.properties.values() %}{{ p.type + p.description }}{% endfor %}"
    model = Model("{% for t in tools %}{{ t.function.name }}" + each + "{% endfor %}<tool_call>" + TEMPLATE)
    assert (
        model.prompt(QUESTION, tools=[tool({"properties": {"a": {"type": ["number", "null"]}}})])[:10] == "findnumber"
    )
