import calendar
import datetime
import ipaddress
import itertools
import json
import uuid

import jsonschema
import pydantic
import pytest

import jfsm
from jfsm.schema.languages.format_checks import is_valid
from jfsm.schema.languages.formats import format_language
from tests.schema.samples import samples

CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER
PYDANTIC = {
    "date": datetime.date,
    "time": datetime.time,
    "date-time": datetime.datetime,
    "duration": datetime.timedelta,
    "email": pydantic.EmailStr,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uri": pydantic.AnyUrl,
    "uuid": uuid.UUID,
}
# Strings that people write, and near misses that are not valid.
EXAMPLES = {
    "date": (["2024-02-29"], ["2023-02-29", "2024-1-05", "0000-01-01"]),
    "time": (["09:30:00Z", "23:59:59.25-05:30"], ["09:30:00", "24:00:00Z", "10:00:60Z"]),
    "date-time": (["2024-03-01T09:30:00.123456+01:00"], ["2024-03-01 09:30:00Z", "2024-04-31T00:00:00Z"]),
    "duration": (["P3Y6M4DT12H30M5S", "PT90M", "P2W", "PT86400S"], ["P", "P1YT", "P1Y2D", "P1Y2W", "PT0.5S"]),
    "email": (["first.o'last+tag@mail.example.co.uk"], ["a..b@example.com", "a" * 65 + "@example.com", "a@"]),
    "idn-email": (["a@example.com"], ["a"]),
    "hostname": (["localhost", "db-1.eu-west-2.example.com", "a" * 63], ["a" * 64, "a_b", "a-", "xn--X", ""]),
    "idn-hostname": (["example.com"], ["-a"]),
    "ipv4": (["192.168.0.255"], ["1.2.3.256", "01.2.3.4"]),
    "ipv6": (["::", "2001:db8::8a2e:370:7334", "::ffff:10.0.0.1"], ["1::2::3", "1:2:3:4:5:6:7", "::1%eth0"]),
    "uri": (
        [
            "https://u:p@example.com:8080/a%20b?q=1&r=/#top",
            "urn:isbn:0451450523",
            "file:///etc/x",
            "s3://b-1/k",
        ],
        ["/relative", "http://a b", "http://a/%zz", "http://a:b/", "http://a/é"],
    ),
    "uri-reference": (["", "../a/b.json#/c", "//example.com", "/", "https://example.com"], ["1:b", "a\\b"]),
    "iri": (["https://bücher.example/größe"], ["größe"]),
    "iri-reference": (["größe#ä"], ["\\"]),
    "uri-template": (["/users/{id}{?page,tags*}{/name:3}"], ["{", "{}", "{a:0}", "a b"]),
    "uuid": (["123e4567-E89B-12d3-a456-426614174000"], ["123e4567e89b12d3a456426614174000"]),
    "json-pointer": (["", "/a~1b/0"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "12/a"], ["01", "/a"]),
    "regex": ([r"^[a-z0-9_-]{3,16}(\.(js|ts))?$", ".*"], ["(a", "*", "[z-a]", "a{3,1}", r"\a"]),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    valid, invalid = EXAMPLES[name]
    assert [text for text in valid + invalid if format_language(name).accepts(text)] == valid


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_string_passes_other_validators(name):
    assert name in CHECKER.checkers, "the format extras of jsonschema are missing"
    adapter = pydantic.TypeAdapter(PYDANTIC.get(name, str))
    count, lengths = (
        (15, (4, 12, 40)) if name.startswith("iri") else (400, (4, 12, 40, 300))
    )  # a slow checker
    for text in samples(format_language(name), count, lengths=lengths):
        CHECKER.check(text, name)
        assert is_valid(name, text)
        adapter.validate_json(json.dumps(text))


def test_dates_follow_the_calendar():
    dates = format_language("date")
    for year in range(1, 10_000):
        assert dates.accepts(f"{year:04}-02-29") == calendar.isleap(year)
    for month, day in itertools.product(range(1, 13), range(33)):
        assert dates.accepts(f"2023-{month:02}-{day:02}") == (0 < day <= calendar.monthrange(2023, month)[1])


# Valid strings that jfsm does not generate, and strings that are not valid. Both are by the RFCs' grammars.
LISTED = {
    "date": (["0000-02-29"], ["2023-02-29", "today"]),
    "time": (["23:59:60Z", "15:59:60-08:00"], ["10:00:60Z", "09:30:00"]),
    "date-time": (["1998-12-31T23:59:60Z"], ["1998-12-31 23:59:59Z", ""]),
    "duration": (["PT10000000S"], ["P1Y2W"]),
    "email": (
        ["root@localhost", "a@example.test", '"a b"@x.org', "a@[127.0.0.1]"],
        ["a..b@x.org", "é@x.org"],
    ),
    "idn-email": (["josé@bücher.example"], ["josé"]),
    "hostname": (["xn--bcher-kva.example", "a." + "b" * 63], ["a_b", "b" * 64]),
    "idn-hostname": (["bücher.example"], ["a b"]),
    "ipv6": (["64:ff9b::192.0.2.33"], ["::1%eth0"]),
    "uri": (["http://[::1]:8080/", "https://1password.9x/", "about:", "http://"], ["/a", "http://[x]/"]),
    "uri-reference": (["//[::1]/a"], ["1:b"]),
    "iri": (["https://example.com/🦊"], ["🦊"]),
    "uri-template": (["/{a%20b:1000}"], ["{"]),
    "relative-json-pointer": (["100/a", "0+1#"], ["01"]),
    "regex": ([r"(?=a)\p{L}", r"(a)\1"], ["(a"]),
}


@pytest.mark.parametrize("name", LISTED)
def test_a_listed_value_needs_only_to_be_valid(name):
    valid, invalid = LISTED[name]
    assert not any(map(format_language(name).accepts, valid))
    listed, formatted = {"enum": valid + invalid}, {"format": name}
    with pytest.warns(UserWarning, match=f"`enum` at #/enum lists .* which is no valid `{name}`"):
        automata = [jfsm.json_schema(listed | formatted)]
    automata += [jfsm.json_schema({"allOf": parts}) for parts in ([listed, formatted], [formatted, listed])]
    texts = [json.dumps(value, ensure_ascii=False) for value in valid]
    assert automata == [jfsm.choice(texts)] * 3


@pytest.mark.parametrize(
    "rule",
    [
        {"pattern": "@localhost$"},
        {"maxLength": 11},
        {"not": {"pattern": "@localhost$"}},
        {"not": {"const": "a@localhost"}},
        {"oneOf": [{"pattern": "^a"}, {"pattern": "localhost"}]},
    ],
)
def test_a_value_that_is_listed_after_a_format_still_meets_the_other_rules(rule):
    values = ["a@localhost", "root@localhost", "a@example.com", "b@x.test", "a"]
    # `if` is applied last, so that the list comes after the negations too.
    schema = {"type": "string", "format": "email", **rule, "if": True, "then": {"enum": values}}
    automaton = jfsm.json_schema(schema)
    validator = jsonschema.Draft202012Validator(schema, format_checker=CHECKER)
    assert [v for v in values if automaton.accepts(json.dumps(v))] == list(filter(validator.is_valid, values))


def test_a_listed_array_needs_only_to_be_unique():
    values = [[1, 2], [1, True], [1, 1.0], [[1], [2]], [{"a": 1, "b": 2}, {"b": 2, "a": 1}], ["a", "b", "a"]]
    schema = {"uniqueItems": True, "enum": values}
    automaton, validator = jfsm.json_schema(schema), jsonschema.Draft202012Validator(schema)
    assert [automaton.accepts(json.dumps(v)) for v in values] == list(map(validator.is_valid, values))
