import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from tests.decode.toys import Wrapped, random_bound, tiny_llama

VOCABULARY = jfsm.Vocabulary([bytes([byte]) for byte in range(23)] + [None], eos_ids=23)
TOKENS, POSITIONS = np.random.default_rng(0).normal(size=(2, 24, 24)).astype(np.float32)

# Each is switched by a leaf of the model, so that they all share their compiled programs.
FAULTS = {
    "sees empty slots": "`prefill` depend on `max_len`.*Empty slots",
    "step is one position late": "after 1 steps differ from an uncached.*wrong position",
    "step stores nothing": "after 8 steps differ from an uncached.*does not store",
    "one position for all rows": "depend on the other rows",
    "prefill ignores the mask": "`prefill` depend on the ids in the padding",
    "prefill counts padding": "`prefill` for a padded row differ.*Positions count the padding",
    "step ignores the mask": "`step` depend on the ids in the padding.*forgets",
    "step counts padding": "`step` for a padded row differ.*not slots",
    "take forgets the mask": "Rows copied by `take` differ",
    "forward is not causal": "`forward` differs.*unpadded row.*not causal",
    "forward ignores the mask": "`forward` differs.*padded rows.*ignores `mask`",
    "the head scales twice": "`hidden_to_logits` of `forward_hidden` differs",
    "step is a little off": r"by 0.02 of their spread \(tolerance=0.001\)",
    "step gives nan": "`step` gives NaN",
    "step rules out a token": "which of them are -inf",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Averager:
    """Its logits are the mean, over the tokens that it sees, of token times position embedding."""

    faults: dict
    vocabulary: jfsm.Vocabulary = dataclasses.field(default=VOCABULARY, metadata={"static": True})

    def embed(self, tokens, positions):
        return jnp.asarray(TOKENS)[tokens] * jnp.asarray(POSITIONS)[positions]

    def mean(self, values, visible):
        return (values * visible[..., None]).sum(-2) / jnp.maximum(visible.sum(-1, keepdims=True), 1)

    def prefill(self, tokens, mask, max_len):
        spare = (0, max_len - mask.shape[1])
        positions = jnp.cumsum(mask | self.faults["prefill counts padding"], axis=1) - 1
        values = jnp.pad(self.embed(tokens, positions), ((0, 0), spare, (0, 0)))
        seen = mask | self.faults["prefill ignores the mask"]
        visible = jnp.pad(seen, ((0, 0), spare), constant_values=self.faults["sees empty slots"])
        return self.mean(values, visible), (values, jnp.pad(mask, ((0, 0), spare)), jnp.int32(mask.shape[1]))

    def step(self, token, cache):
        values, real, slot = cache
        position = real.sum(1) + self.faults["step is one position late"]
        position = jnp.where(self.faults["step counts padding"], slot, position)
        position = jnp.where(self.faults["one position for all rows"], position[0], position)
        written, real = values.at[:, slot].set(self.embed(token, position)), real.at[:, slot].set(True)
        filled = jnp.arange(real.shape[1])[None] <= slot
        logits = self.mean(written, jnp.where(self.faults["step ignores the mask"], filled, real))
        logits *= jnp.where(self.faults["step is a little off"], 1.02, 1)
        logits += jnp.where(self.faults["step gives nan"], jnp.nan, 0)
        logits = logits.at[:, 0].add(jnp.where(self.faults["step rules out a token"], -jnp.inf, 0))
        return logits, (jnp.where(self.faults["step stores nothing"], values, written), real, slot + 1)

    def take(self, cache, rows):
        values, real, slot = cache
        return values[rows], real[jnp.where(self.faults["take forgets the mask"], 0, rows)], slot

    def forward(self, tokens, mask):
        mask |= self.faults["forward ignores the mask"]
        causal = jnp.tri(mask.shape[1], dtype=bool) | self.faults["forward is not causal"]
        values = self.embed(tokens, jnp.cumsum(mask, axis=1) - 1)
        return self.mean(values[:, None], mask[:, None] & causal[None])

    def forward_hidden(self, tokens, mask):
        return self.forward(tokens, mask) / 2

    def hidden_to_logits(self, hidden):
        return hidden * jnp.where(self.faults["the head scales twice"], 4, 2)


def averager(fault=None):
    return Averager({name: np.bool_(name == fault) for name in FAULTS})


@jax.tree_util.register_static
class Bigram:
    """A model with only the required members. Its cache is what `start` and `advance` make it."""

    vocabulary = VOCABULARY

    def __init__(self, start=lambda tokens: (), advance=lambda token, cache: cache, logits=None):
        self.start, self.advance = start, advance
        self.logits = logits or (lambda token: jnp.asarray(TOKENS)[token].at[:, 3].set(-jnp.inf))

    def prefill(self, tokens, mask, max_len):
        return self.logits(tokens[:, -1]), self.start(tokens)

    def step(self, token, cache):
        return self.logits(token), self.advance(token, cache)


def test_consistent_models_pass():
    jfsm.check_model(averager())
    jfsm.check_model(Bigram(), length=4)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault):
    with pytest.raises(jfsm.Error, match=FAULTS[fault]):
        jfsm.check_model(averager(fault))


def test_the_tolerance_is_wider_on_request_or_in_half_precision():
    model = averager("step is a little off")
    jfsm.check_model(model, tolerance=0.03)
    jfsm.check_model(Averager(model.faults | {"weight": jnp.ones(1, jnp.bfloat16)}))


@jax.tree_util.register_static
class EncoderDecoder:
    """The prompt sets a memory, and the decoder begins at id 0."""

    vocabulary = VOCABULARY

    def __init__(self, masks=True):
        self.masks = masks

    def prefill(self, tokens, mask, max_len):
        memory = (jnp.asarray(POSITIONS)[tokens] * (mask | (not self.masks))[..., None]).sum(1)
        return self.step(jnp.zeros(len(tokens), int), memory)

    def step(self, token, memory):
        return jnp.asarray(TOKENS)[token] + memory, memory


def test_an_encoder_decoder():
    with pytest.raises(jfsm.Error, match="pass `encoder_decoder=True`"):
        jfsm.check_model(EncoderDecoder(), length=4)
    jfsm.check_model(EncoderDecoder(), length=4, encoder_decoder=True)
    with pytest.raises(jfsm.Error, match="ids in the padding"):
        jfsm.check_model(EncoderDecoder(masks=False), length=4, encoder_decoder=True)
    with pytest.raises(jfsm.Error, match="must have no `forward`"):
        jfsm.check_model(averager(), encoder_decoder=True)


def test_a_bound_function_must_be_causal():
    jfsm.check_model(
        jfsm.bind(lambda weights, tokens: weights[tokens].cumsum(1), TOKENS, VOCABULARY), length=4
    )
    with pytest.raises(jfsm.Error, match="not causal"):
        jfsm.check_model(
            jfsm.bind(lambda weights, tokens: weights[tokens[:, ::-1]].cumsum(1), TOKENS, VOCABULARY)
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            Bigram(lambda tokens: {"ids": tokens}, lambda token, cache: {"ids": cache["ids"].repeat(2, 1)}),
            r"changes cache\['ids'\] from int32\[1, 1\] to int32\[1, 2\]",
        ),
        (Bigram(advance=lambda token, cache: [token]), "changes the structure"),
        (Bigram(advance=lambda token, cache: int(token[0])), "`step` fails under `jit`. Concretization"),
        (Bigram(logits=lambda token: jnp.zeros((len(token), 1, 24))), r"`prefill` must give logits of shape"),
        (
            Bigram(lambda tokens: tokens.T, lambda token, cache: cache.at[0].set(token)),
            r"(?s)default `take` fails.*Give the model a `take",
        ),
        (TOKENS, "not a model"),
    ],
)
def test_a_broken_protocol_is_named(model, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.check_model(model, length=4)


@pytest.mark.parametrize(
    "options", [{"length": 3}, {"length": "8"}, {"tolerance": -1}, {"tolerance": np.nan}, {"tolerance": "1"}]
)
def test_bad_options(options):
    with pytest.raises(jfsm.Error, match=f"^check_model: `{next(iter(options))}`"):
        jfsm.check_model(averager(), **options)


@pytest.mark.parametrize(
    ("member", "fault", "message"),
    [
        (
            "extend",
            lambda inner, tokens, cache: inner.extend(tokens[:, ::-1], cache),
            "`extend` of a `new_cache`",
        ),
        (
            "commit",
            lambda inner, extended, counts: inner.commit(extended, counts + 1),
            "after `commit` and `put`",
        ),
        (
            "put",
            lambda inner, cache, rows, source: inner.put(cache, rows[::-1], source),
            "after `commit` and `put`",
        ),
    ],
    ids=["extend", "commit", "put"],
)
def test_a_fault_in_the_cursors_is_named(member, fault, message):
    def method(name):
        if name == member:
            return lambda self, *arguments: fault(self.inner, *arguments)
        return lambda self, *arguments: getattr(self.inner, name)(*arguments)

    kind = type(
        "Faulty", (Wrapped,), {name: method(name) for name in ("new_cache", "extend", "commit", "put")}
    )
    jax.tree_util.register_dataclass(kind, ["inner"], ["kind"])
    with pytest.raises(jfsm.Error, match=message):
        jfsm.check_model(kind(random_bound(VOCABULARY), member), length=8)


@pytest.mark.slow
def test_a_wrapper_is_told_what_it_loses():
    inner = tiny_llama()
    with pytest.warns(
        UserWarning, match="Wrapped has .* without drafts, refilled rows and cached contexts.*`fork`"
    ):
        jfsm.check_model(Wrapped(inner), length=4)
    with warnings.catch_warnings(action="error"):
        jfsm.check_model(inner, length=4)


def test_a_fork_that_forgets_its_prefix_is_named():
    class Forgetful(Wrapped):
        def step(self, token, cache, prefixes=()):
            return self.inner.step(token, cache)

    for name in ("new_cache", "extend", "commit", "put", "fork", "hidden_to_logits"):
        setattr(Forgetful, name, lambda self, *given, name=name: getattr(self.inner, name)(*given))
    jax.tree_util.register_dataclass(Forgetful, ["inner"], ["kind"])
    with pytest.raises(jfsm.Error, match="`step` after `fork` differs"):
        jfsm.check_model(Forgetful(tiny_llama(), "forgetful"), length=8)
