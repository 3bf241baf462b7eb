import calendar
import datetime
import ipaddress
import itertools
import json
import uuid

import jsonschema
import pydantic
import pytest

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
        adapter.validate_json(json.dumps(text))


def test_dates_follow_the_calendar():
    dates = format_language("date")
    for year in range(1, 10_000):
        assert dates.accepts(f"{year:04}-02-29") == calendar.isleap(year)
    for month, day in itertools.product(range(1, 13), range(33)):
        assert dates.accepts(f"2023-{month:02}-{day:02}") == (0 < day <= calendar.monthrange(2023, month)[1])


def test_other_names_are_annotations():
    assert format_language("int32") is None
