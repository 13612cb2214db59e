"""Random JSON schemas, each with a maker of values that mostly fit it."""

NAMES = ["a", "ab", "limit", "query", "naïve", "x-1", "x-2", 'a/"b"', "🦊"]
TEXTS = [
    "",
    "a",
    "ab",
    "b/a\\",
    "Montréal",
    "Zürich",
    "üü🦌",
    'a "b"',
    "<a href='/'>&\n\t</a>",
    "\x00\x7f\u200d",
    "} ]",
]
PATTERNS = {"^[a-zé]+$": ["a", "éa"], "/": ["b/a\\", "/"], r"^\d{2}-.$": ["12-🦊", '00-"']}
SCALARS = ["null", "boolean", "integer", "number", "string", "pattern", "enum"]
KINDS = [*SCALARS, "array", "tuple", "object", "object", "anyOf", "allOf", "reference"]


def random_value(random, depth=2):
    choices = [None, True, False, 0, -7, 250, 0.25, -1.5e-7, *random.sample(TEXTS, 4)]
    if depth:
        inner = random_value(random, depth - 1)
        choices += [[], [inner], {}, {random.choice(NAMES): inner}]
    return random.choice(choices)


def random_schema(random, kind):
    """Return a schema of this kind, and a function that makes values for it."""
    generator = _Generator(random)
    schema, make = generator.schema(kind, depth=3)
    return schema | {"$defs": generator.definitions}, make


class _Generator:
    def __init__(self, random):
        self.random = random
        self.definitions = {}

    def inner(self, depth):
        return self.schema(self.random.choice(KINDS if depth > 1 else SCALARS), depth - 1)

    def some(self, **keywords):
        return {keyword: value for keyword, value in keywords.items() if self.random.random() < 0.4}

    def schema(self, kind, depth):
        return getattr(self, f"_{kind}")(depth)

    def _null(self, depth):
        return {"type": "null"}, lambda: None

    def _boolean(self, depth):
        return {"type": "boolean"}, lambda: self.random.random() < 0.5

    def _integer(self, depth):
        return {"type": "integer", **self.some(minimum=-5, exclusiveMaximum=121)}, lambda: self.random.randint(-5, 120)

    def _number(self, depth):
        numbers = [-0.5, 0.0, 3, 1e-05, 0.125, 99.5, 250.0]
        return {"type": "number", **self.some(minimum=-0.5, maximum=250)}, lambda: self.random.choice(numbers)

    def _string(self, depth):
        return {"type": "string", **self.some(minLength=1, maxLength=20)}, lambda: self.random.choice(TEXTS)

    def _pattern(self, depth):
        pattern = self.random.choice(list(PATTERNS))
        schema = {"type": "string", "pattern": pattern, **self.some(maxLength=4)}
        return schema, lambda: self.random.choice(PATTERNS[pattern])

    def _enum(self, depth):
        values = [random_value(self.random) for _ in range(3)]
        return {"enum": values}, lambda: self.random.choice(values)

    def _array(self, depth):
        items, make = self.inner(depth)
        schema = {"type": "array", "items": items, **self.some(minItems=1, maxItems=2)}
        return schema, lambda: [make() for _ in range(self.random.randint(0, 3))]

    def _tuple(self, depth):
        items, makers = zip(self.inner(depth), self.inner(depth), strict=True)
        schema = {"type": "array", "prefixItems": list(items), **self.some(items=False, minItems=1)}
        return schema, lambda: [make() for make in makers[: self.random.randint(0, 2)]]

    def _object(self, depth):
        listed = {name: self.inner(depth) for name in self.random.sample(NAMES, self.random.randint(1, 4))}
        required = [name for name in listed if self.random.random() < 0.4]
        others, make_other = self.inner(depth)
        schema = {"type": "object", "properties": {name: inner for name, (inner, _) in listed.items()}}
        schema |= {"required": required, **self.some(additionalProperties=self.random.choice([False, others]))}
        schema |= self.some(minProperties=1, maxProperties=len(required) + 1)
        schema |= self.some(patternProperties={"^y": others, "é$": {"description": "It overlaps the other."}})

        def make():
            value = {
                name: make() for name, (_, make) in listed.items() if name in required or self.random.random() < 0.6
            }
            return value | self.some(**{self.random.choice(["y", "yé"]): make_other()})

        return schema, make

    def _anyOf(self, depth):  # noqa: N802
        schemas, makers = zip(self.inner(depth), self.inner(depth), strict=True)
        return {"anyOf": list(schemas)}, lambda: self.random.choice(makers)()

    def _allOf(self, depth):  # noqa: N802
        schema, make = self.inner(depth)
        return {"allOf": [schema, self.some(maxLength=8, maximum=100, maxItems=2)]}, make

    def _reference(self, depth):
        """A definition that contains itself."""
        leaf, make_leaf = self.inner(depth)
        reference = {"$ref": f"#/$defs/tree{len(self.definitions)}"}
        self.definitions[f"tree{len(self.definitions)}"] = {"anyOf": [leaf, {"type": "array", "items": reference}]}
        return dict(reference), lambda: self.random.choice([make_leaf(), [make_leaf(), [make_leaf()]]])
