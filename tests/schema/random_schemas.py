"""Seeded random schemas, over so few names and values that their parts often overlap."""

NAMES = ["a", "b", "ab", "é"]
VALUES = [None, True, False, 0, 1, 2, 1.5, -3, "", "a", "ab", 'b"', [], [1], [1, "a"], {}, {"a": 1}]
TYPES = ["object", "object", "array", "string", "number", "integer", "boolean", "null"]
PATTERNS = ["^a", "b", "^[ab]{2}", "[^a]"]  # no `$`, which Python and ECMA-262 read differently
FORMATS = ["date", "date-time", "time", "ipv4", "ipv6", "uuid", "email"]
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"


def random_schema(rng):
    schema = {"allOf": [_schema(rng, 3, None, True)], "$defs": {"d": _schema(rng, 2, None, False)}}
    if rng.random() < 0.3:
        # Under draft 2019-09, `jsonschema` misses the keys that `additionalProperties` evaluates.
        older = [DRAFT_7] if "unevaluatedProperties" in repr(schema) else [DRAFT_7, DRAFT_2019]
        schema["$schema"] = rng.choice(older)
    return schema


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.4:
        return {name: random_value(rng, depth - 1) for name in NAMES if rng.random() < 0.5}
    if kind < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice(VALUES)


def _schema(rng, depth, kind, may_refer):
    if rng.random() < 0.06:
        return rng.random() < 0.6
    kind = kind if kind and rng.random() < 0.8 else rng.choice(TYPES)

    def child():
        return _schema(rng, depth - 1, None, True)

    def same():
        return _schema(rng, depth - 1, kind, may_refer)

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def count():
        return rng.randrange(4)

    makers = {"enum": lambda: rng.sample(VALUES, 8)} if rng.random() < 0.3 else {}
    if kind == "object":
        makers |= {"required": names, "minProperties": count, "maxProperties": count}
        makers["dependentRequired"] = lambda: {rng.choice(NAMES): names()}
        if depth:
            makers |= dict.fromkeys(["additionalProperties", "unevaluatedProperties"], child)
            makers["patternProperties"] = lambda: {rng.choice(PATTERNS): child()}
            makers["propertyNames"] = lambda: _schema(rng, depth - 1, "string", False)
            makers[rng.choice(["dependentSchemas", "dependencies"])] = lambda: {rng.choice(NAMES): same()}
    elif kind == "array":
        makers |= dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], count)
        makers["uniqueItems"] = lambda: True
        if depth:
            makers |= dict.fromkeys(["items", "contains", "unevaluatedItems"], child)
            makers["prefixItems"] = lambda: [child() for _ in names()]
    elif kind == "string":
        makers |= {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)}
        makers["format"] = lambda: rng.choice(FORMATS)
    elif kind in ("number", "integer"):
        bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        makers |= dict.fromkeys(bounds, lambda: rng.choice([-3, 0, 1, 1.5, 2, 12]))
        makers["multipleOf"] = lambda: rng.choice([1, 2, 3, 0.5])
    else:
        makers["const"] = lambda: rng.choice(VALUES)

    schema = {"type": rng.choice([kind, [kind, "null"]])} if rng.random() < 0.7 else {}
    if kind == "object" and depth and rng.random() < 0.7:
        schema["properties"] = {name: child() for name in names()}
    for keyword in rng.sample(sorted(makers), rng.randint(0, min(3, len(makers)))):
        schema[keyword] = makers[keyword]()
    keyword = rng.choice(["allOf", "anyOf", "oneOf", "oneOf", "not", "if", "$ref", None, None, None])
    if keyword == "$ref" and may_refer:
        schema["$ref"] = "#/$defs/d"
    elif keyword in ("not", "if") and depth:
        schema |= {name: same() for name in (["not"] if keyword == "not" else ["if", "then", "else"])}
    elif keyword and keyword.endswith("Of") and depth:
        schema[keyword] = [same() for _ in range(rng.randint(2, 3))]
    return schema
