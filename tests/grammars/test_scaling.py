"""The cost of a grammar grows in step with its rules. Work is counted, since times are noisy."""

import functools
import operator
import pickle

import pytest

import jfsm
from jfsm.automata.core.budget import Budget
from jfsm.grammars.machine.subsets import _PushdownConstruction


@pytest.fixture
def work_of(monkeypatch):
    """Runs a function, and gives the work of all its budgets together."""
    budgets, initialise = [], Budget.__init__
    monkeypatch.setattr(
        Budget, "__init__", lambda self, *most: budgets.append(self) or initialise(self, *most)
    )

    def work_of(function):
        budgets.clear()
        function()
        return sum(budget.spent for budget in budgets)

    return work_of


def chain(body, last):
    """In `body`, N stands for the rule's number and NEXT for the rule after it."""

    def text(size):
        rules = (f"r{n} ::= {body}".replace("NEXT", f"r{n + 1}").replace("N", str(n)) for n in range(size))
        return "\n".join(["root ::= r0", *rules, f"r{size} ::= {last}"])

    return text


def wide(body):
    def text(size):
        rules = (f"r{n} ::= {body}".replace("N", str(n)) for n in range(size))
        return "\n".join(['root ::= "x" | ' + " | ".join(f"r{n}" for n in range(size)), *rules])

    return text


# Each with a text that it has at 160 rules, and one that it lacks.
SHAPES = {
    "right chain": (chain('"a" NEXT | "b"', '"z"'), "a" * 160 + "z", "a" * 160 + "b"),
    "left chain": (chain('NEXT "N," | "b"', '"z"'), "b2,1,0,", "b2,0,"),
    "middle chain": (chain('"a" NEXT "c" | "b"', '"z"'), "a" * 99 + "b" + "c" * 99, "aabc"),
    "chain of loops": (chain('"a" rN | "b" NEXT', '"z"'), "ab" * 160 + "z", "ab" * 159 + "z"),
    "chain to a box": (chain('"a" NEXT | "b"', '"(" root ")"'), "a" * 160 + "(ab)", "a(ab)"),
    "cycle of words": (chain('"a" NEXT "c" | "b"', '"d" root "e"'), "aabcc", "aabc"),
    "calls": (wide('"fN(" root ")"'), "f1(f159(x))", "f1(f160(x))"),
    "lists": (wide('"(fN " root ")"'), "(f1 (f159 x))", "(f1 (f159 x)"),
    "tags": (wide('"<tN>" root* "</tN>"'), "<t1><t159>x</t159></t1>", "<t1><t159>x</t1></t159>"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_work_is_linear_in_the_rules(shape, work_of):
    text, valid, invalid = SHAPES[shape]
    few, many = (work_of(functools.partial(jfsm.from_gbnf, text(size))) for size in (40, 160))
    assert many < 5 * few
    grammar = jfsm.from_gbnf(text(160))
    assert grammar.accepts(valid)
    assert not grammar.accepts(invalid)


def nests(count):
    return [jfsm.from_gbnf(f'root ::= "k{n}(" root* ")"') for n in range(count)]


def records(count):
    schemas = ({"type": "object", "properties": {f"k{n}": {"type": "integer"}}} for n in range(count))
    return [jfsm.literal(f"{n}=") + jfsm.json_schema(schema) for n, schema in enumerate(schemas)]


@pytest.mark.parametrize(
    ("operands", "join", "valid", "invalid"),
    [
        (nests, operator.or_, "k79(k79())", "k79(k0())"),
        (nests, operator.add, "".join(f"k{n}()" for n in range(80)), "".join(f"k{n}()" for n in range(79))),
        (records, operator.or_, '79={"k79":1}', '79={"k0":1}'),
    ],
    ids=["grammars by |", "grammars by +", "schemas by |"],
)
def test_work_is_linear_in_the_operands_of_a_join(operands, join, valid, invalid, work_of):
    def check(parts):
        joined = functools.reduce(join, parts)
        assert joined.accepts(valid) == (len(parts) == 80)
        assert not joined.accepts(invalid)
        assert isinstance(joined, jfsm.Automaton) == (operands is records)

    few, many = (work_of(functools.partial(check, operands(count))) for count in (20, 80))
    assert many < 5 * few


def test_a_long_join_is_used_like_any_other():
    joined = functools.reduce(operator.or_, nests(12))
    mixed = pickle.loads(pickle.dumps((joined + jfsm.literal(";")) | joined.repeat(2, 2)))
    assert [mixed.accepts(text) for text in ("k11();", "k0()k11()", "k11()")] == [True, True, False]
    table = jfsm.compile(joined, jfsm.Vocabulary([None, b"k11(", b"k12(", b"k", b"1", b"2", b"(", b")"], 0))
    assert table.allowed(table.init(1))[0].nonzero()[0].tolist() == [1, 3]
    with pytest.raises(jfsm.Error, match="int"):
        joined | 5


def test_a_long_join_keeps_the_limits_that_were_raised_around_it():
    parts = nests(40)
    with jfsm.limits(max_work=30_000):
        with jfsm.limits(max_work=1_000_000):
            allowed = functools.reduce(operator.add, parts)
        assert not allowed.accepts("k0()")
        refused = functools.reduce(operator.add, parts)
        with pytest.raises(jfsm.LimitError):
            refused.accepts("k0()")
    assert not refused.accepts("k0()")


def test_a_long_join_of_values_that_look_like_text():
    parts = [*records(10), jfsm.literal("0={}!")]
    joined = functools.reduce(operator.or_, parts)
    texts = "0={}!", "0={}", '9={"k9":1}', "1={}!"
    assert [joined.accepts(text) for text in texts] == [True, True, True, False]


def test_a_depth_out_of_reach_is_refused_at_a_steady_cost(monkeypatch):
    """A thread counts as one step. If it grew with its stack, so would the time to spend `max_work`."""
    constructions, run = [], _PushdownConstruction.run
    monkeypatch.setattr(_PushdownConstruction, "run", lambda self: constructions.append(self) or run(self))
    with jfsm.limits(max_work=1_000_000), pytest.raises(jfsm.LimitError, match="max_work=1,000,000"):
        jfsm.from_gbnf('p ::= "a" p "a" | ""', "p", max_depth=10**6)
    threads = constructions[0]._threads
    assert len(threads) > 200
    assert max(len(repr(thread)) for thread in threads) < 100
