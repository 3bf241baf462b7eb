"""Random grammars, with a recogniser of their own that shares nothing with jfsm's."""

import warnings

import jfsm

CHARACTERS = "ab,()[]"


def quietly(function, *arguments, **options):
    """The result, and the text of the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = function(*arguments, **options)
    return result, " ".join(str(each.message) for each in caught)


class RandomGrammar:
    """`rules` maps numbers to alternatives: tuples of numbers and characters. Rule 0 is the start."""

    def __init__(self, rng):
        self.rng, self.count = rng, rng.randint(1, 3)
        self.rules = dict.fromkeys(range(self.count))
        lines = []
        for rule in range(self.count):
            text, self.rules[rule] = self.alternatives(2)
            lines.append(f"{self.name(rule)} ::= {text}")
        self.gbnf = "\n".join(lines)
        ending = set()
        for _ in self.rules:
            ending |= {
                rule for rule, options in self.rules.items() if any(self.ends(o, ending) for o in options)
            }
        self.rules = {
            rule: [o for o in options if self.ends(o, ending)] for rule, options in self.rules.items()
        }

    def ends(self, option, ending):
        return all(isinstance(part, str) or part in ending for part in option)

    def name(self, rule):
        return f"rule-{rule}" if rule else "root"

    def new_rule(self, *options):
        self.rules[len(self.rules)] = list(options)
        return len(self.rules) - 1

    def alternatives(self, depth):
        texts, options = zip(*(self.sequence(depth) for _ in range(self.rng.randint(2, 3))), strict=True)
        return " | ".join(texts), list(options)

    def sequence(self, depth):
        items = [self.item(depth) for _ in range(self.rng.choice([0, 1, 1, 1, 2, 2, 3]))]
        return " ".join(text for text, _ in items), sum((parts for _, parts in items), ())

    def item(self, depth):
        kind = self.rng.choice(
            ["text", "text", "rule", "rule", *["pair", "pair", "group", "repeat"] * bool(depth)]
        )
        if kind == "text":
            text = "".join(
                self.rng.choices(CHARACTERS, [8, 8, 4, 1, 1, 0.5, 0.5], k=self.rng.choice([1, 1, 2]))
            )
            return f'"{text}"', tuple(text)
        if kind == "rule":
            rule = self.rng.randrange(self.count)
            return self.name(rule), (rule,)
        if kind == "group":
            text, options = self.alternatives(depth - 1)
            return f"({text})", (self.new_rule(*options),)
        text, parts = self.sequence(depth - 1) if self.rng.random() < 0.4 else self.item(0)
        if kind == "pair":
            opener, closer = self.rng.choice(["()", "()", "[]"])
            return f'"{opener}" {text} "{closer}"', (opener, *parts, closer)
        suffix, again = self.rng.choice(["*", "+", "?", "{1,2}"]), (len(self.rules), *parts)
        options = {"*": [(), again], "+": [parts, again], "?": [(), parts], "{1,2}": [parts, 2 * parts]}
        return f"({text}){suffix}", (self.new_rule(*options[suffix]),)

    def start(self):
        """A chart has a set of (rule, what it has yet to read, where it began) for each place."""
        return self.closed([], {(0, option, 0) for option in self.rules[0]})

    def after(self, chart, text):
        for character in text:
            moved = {(rule, rest[1:], at) for rule, rest, at in chart[-1] if rest[:1] == (character,)}
            chart = self.closed(chart, moved)
        return chart

    def closed(self, chart, items):
        chart, size = [*chart, items], -1
        while size < len(items):
            size = len(items)
            for rule, rest, at in list(items):
                if not rest:
                    items |= {
                        (other, more[1:], since) for other, more, since in chart[at] if more[:1] == (rule,)
                    }
                elif isinstance(rest[0], int):
                    items |= {(rest[0], option, len(chart) - 1) for option in self.rules[rest[0]]}
        return chart

    def is_match(self, chart):
        return (0, (), 0) in chart[-1]

    def built(self):
        """None if it has no text."""
        try:
            with jfsm.limits(max_work=600_000):
                return quietly(jfsm.from_gbnf, self.gbnf, max_depth=2)
        except jfsm.UnsatisfiableError:
            assert not self.rules[0]
        except jfsm.LimitError:
            pass
        return None, ""
