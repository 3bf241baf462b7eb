"""Small chat templates, one for each kind of format. Their tags differ from those of any model."""


def template(calls, *, text="{{ m.content }}", thinking="", prompt="", ending="<eos>", answer=None):
    """`calls` sees `m`, the message. Without `answer`, a turn has the same parts with calls and without."""
    turn = text + "{% if m.tool_calls %}" + calls + "{% endif %}" + ending
    if answer:
        turn = "{% if m.tool_calls %}" + calls + ending + "{% else %}" + answer + "{% endif %}"
    return (
        "{% for m in messages %}[{{ m.role }}]\n{% if m.role != 'assistant' %}{{ m.content }}<eos>{% else %}"
        + (thinking + turn + "{% endif %}{% endfor %}")
        + ("{% if add_generation_prompt %}[assistant]\n" + prompt + "{% endif %}")
    ).replace("\n", "{{ '\\n' }}")


def each(call, sep=""):
    return "{% for c in m.tool_calls %}{% set name, args = c.function.name, c.function.arguments %}" + (
        call + "{% if not loop.last %}" + sep + "{% endif %}{% endfor %}"
    )


def members(member, sep="", order="items"):
    return (
        "{% for k, v in args|"
        + order
        + " %}"
        + member
        + "{% if not loop.last %}"
        + sep
        + "{% endif %}{% endfor %}"
    )


JSON = "{{ args|tojson }}"
NAMED = '{"name": "{{ name }}", "arguments": ' + JSON
TAGGED = each("<use>\n" + NAMED + "}\n</use>", "\n")
GAP = "{{ m.content }}{% if m.content and m.tool_calls %}\n{% endif %}"
THINKING = "<muse>\n{{ m.reasoning_content or '' }}\n</muse>\n\n"
BARE_VALUE = (
    "{% macro w(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v|dictsort %}{{ k }}:{{ w(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ w(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "JSON between tags": template(TAGGED, text=GAP, thinking=THINKING),
    "a prompt that opens the thinking": template(TAGGED, text=GAP, thinking=THINKING, prompt="<muse>\n"),
    "bare JSON": template(
        "{% if m.tool_calls|length > 1 %}{{ raise_exception('One call.') }}{% endif %}"
        + each('{"tool":"{{ name }}","input":{{ args|tojson(separators=(",", ":")) }}}'),
        answer="{{ m.content }}<eos>",
    ),
    "a space before the tag": template(each(" <use>" + NAMED + "}</use>")),
    "a space before an answer": template(TAGGED, answer=" {{ m.content }}<eos>"),
    "a name and JSON": template(each("[CALL]{{ name }}[WITH]" + JSON)),
    "a list with ids": template("[CALLS][" + each(NAMED + ', "id": "{{ c.id }}"}', ", ") + "]"),
    "numbered calls": template(each("<use>{{ name }}:{{ loop.index }}<with>" + JSON + "</use>")),
    "arguments as JSON text": template(each("<use>{{ name + ':' + args }}</use>")),
    "tagged arguments": template(
        each(
            "<use>\n<tool={{ name }}>\n"
            + members("<arg={{ k }}>\n{{ v|tojson if v is sequence and v is not string else v }}\n</arg>\n")
            + "</use>",
            "\n",
        ),
        text=GAP,
    ),
    "keys and values in tags": template(
        each(
            "<use>{{ name }}\n"
            + members("<k>{{ k }}</k><v>{{ v if v is string else v|tojson }}</v>")
            + "</use>"
        )
    ),
    "bare keys, sorted": BARE_VALUE
    + template(
        each("<use>{{ name }}{{ w(args) }}</use>") + "{{ m.content }}<|tool_response>",
        ending="",
        answer="{{ m.content }}<turn|>",
    ),
    "channels": template(
        " for=tools.{{ m.tool_calls[0].function.name }}<|to|>json<|body|>"
        "{{ m.tool_calls[0].function.arguments|tojson }}",
        thinking="{% if m.thinking %}<|to|>self<|body|>{{ m.thinking }}<|next|>assistant{% endif %}",
        ending="<|call|>",
        answer="<|to|>user<|body|>{{ m.content }}<|return|>",
    ),
    "Python": template(
        "<use>[" + each("{{ name }}(" + members("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", ", ") + "]</use>"
    ),
    "Python without escapes": template(
        "<use>"
        + each(
            "{{ name }}(" + members('{{ k }}={{ "\'" + v + "\'" if v is string else v }}', ", ") + ")", "\n"
        )
        + "</use>"
    ),
    "every value in quotes": template(
        "[" + each("{{ name }}(" + members('{{ k }}="{{ v }}"', ", ") + ")", ", ") + "]",
        answer="{{ m.content }}<eos>",
    ),
}
