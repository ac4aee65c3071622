"""The one decoder: a loop over a model's description, in the ops that every back end provides."""

from typing import Protocol, TypeVar

from headrace.model.description import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Dense,
    Experts,
    Layer,
    Mixer,
    Model,
    Norm,
    Rope,
)
from headrace.model.stored import Matrix, Vector

Rows = TypeVar("Rows")


class Ops(Protocol[Rows]):
    """Ops on one step's activations, which have a row for each token.

    A product's input always comes from `add_norm`, a gate or a mixer, and feeds nothing else. So
    a back end may keep those rows in the form that its products want.
    """

    def embed(self, table: Matrix, scale: float) -> Rows: ...

    def rotations(self, rope: Rope) -> Rows:
        """The cosines, then the sines, for each token's position."""

    def add_norm(self, residual: Rows, update: Rows | None, norm: Norm | None) -> Rows:
        """Add `update` to `residual` in place, and return the sum's norm, or else the sum."""

    def norm(self, x: Rows, norm: Norm) -> None:
        """In place, as are the next three."""

    def scale(self, x: Rows, factor: Vector) -> None: ...

    def add(self, x: Rows, update: Rows, share: Rows | None = None) -> None:
        """With `share`, a row's update is weighed by the sigmoid of its one column."""

    def softcap(self, x: Rows, cap: float) -> None: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def gated_linear(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows: ...

    def gate(self, gates: Rows, values: Rows, group: int, activation: Activation) -> Rows:
        """`values` has several groups of as many columns as `gates`, and this gates one of them."""

    def experts(self, x: Rows, router_logits: Rows, experts: Experts) -> Rows: ...

    def rope_and_store(self, projected: Rows, rotations: Rows | None, attention: Attention) -> None:
        """Norm, rotate and grow the queries in place. Norm, rotate and cache keys and values."""

    def attention(self, projected: Rows, attention: Attention) -> Rows: ...

    def convolve(self, projected: Rows, convolution: Convolution) -> Rows:
        """Over the first columns. This and the next op advance, restore and save their state."""

    def delta_rule(self, convolved: Rows, projected: Rows, rule: DeltaRule) -> Rows: ...

    def keep_logit_rows(self, x: Rows) -> Rows: ...


def forward(model: Model, ops: Ops[Rows]) -> Rows:
    """The logits of the tokens whose logits the step wants."""
    return head(model, ops, layers(model, ops))


def layers(model: Model, ops: Ops[Rows]) -> Rows:
    """All that comes before the head."""
    residual = ops.embed(model.embedding, model.embedding_scale)
    rotations = {rope: ops.rotations(rope) for rope in model.ropes}
    layer_inputs, update = _layer_inputs(ops, model, residual), None
    for index, layer in enumerate(model.layers):
        mixed = _mix(ops, layer.mixer, ops.add_norm(residual, update, layer.mixer_norm), rotations)
        if index == len(model.layers) - 1:
            # Caches and states are complete, so the other rows have nothing more to give.
            mixed, residual = ops.keep_logit_rows(mixed), ops.keep_logit_rows(residual)
            layer_inputs = None if layer_inputs is None else ops.keep_logit_rows(layer_inputs)
        update = _adjusted(ops, ops.linear(mixed, layer.mixer.output), layer.after_mixer)
        normed = ops.add_norm(residual, update, layer.feed_forward_norm)
        update = _feed_forward(ops, layer, normed, residual)
        if (own := layer.input_gate) and layer_inputs is not None:
            gates = ops.linear(ops.add_norm(residual, update, None), own.gate)
            gated = ops.gate(gates, layer_inputs, index, own.activation)
            update = _adjusted(ops, ops.linear(gated, own.output), own.post_norm)
        if layer.scale:
            ops.add(residual, update)
            ops.scale(residual, layer.scale)
            update = None
    return ops.add_norm(residual, update, model.final_norm)


def head(model: Model, ops: Ops[Rows], normed: Rows) -> Rows:
    logits = ops.linear(normed, model.head)
    if model.logit_softcap:
        ops.softcap(logits, model.logit_softcap)
    return logits


def _layer_inputs(ops: Ops[Rows], model: Model, embedded: Rows) -> Rows | None:
    if not (inputs := model.layer_inputs):
        return None
    projected = ops.linear(ops.add_norm(embedded, None, None), inputs.projection)
    ops.norm(projected, inputs.norm)
    ops.add(projected, ops.embed(inputs.table, inputs.table_scale))
    return projected


def _mix(ops: Ops[Rows], mixer: Mixer, normed: Rows, rotations: dict[Rope, Rows]) -> Rows:
    projected = ops.linear(normed, mixer.input)
    if isinstance(mixer, Attention):
        ops.rope_and_store(projected, rotations[mixer.rope] if mixer.rope else None, mixer)
        return ops.attention(projected, mixer)
    convolved = ops.convolve(projected, mixer.convolution)
    if isinstance(mixer, DeltaRule):
        return ops.delta_rule(convolved, projected, mixer)
    return convolved


def _feed_forward(ops: Ops[Rows], layer: Layer, normed: Rows, residual: Rows) -> Rows:
    dense = layer.dense
    if experts := layer.experts:
        inputs, router_inputs = (
            ops.add_norm(residual, None, norm) if norm else normed
            for norm in (experts.norm, experts.router_norm)
        )
        routed = ops.experts(inputs, ops.linear(router_inputs, experts.router), experts)
        result = _adjusted(ops, routed, experts.post_norm)
        if dense:
            share = ops.linear(normed, dense.share) if dense.share else None
            ops.add(result, _dense(ops, dense, normed), share)
    else:
        assert dense, "a layer has a feed-forward"
        result = _dense(ops, dense, normed)
    return _adjusted(ops, result, layer.after_feed_forward)


def _dense(ops: Ops[Rows], dense: Dense, normed: Rows) -> Rows:
    gated = ops.gated_linear(normed, dense.gate_up, dense.activation)
    return _adjusted(ops, ops.linear(gated, dense.down), dense.post_norm)


def _adjusted(ops: Ops[Rows], x: Rows, by: Norm | Vector | None) -> Rows:
    if isinstance(by, Norm):
        ops.norm(x, by)
    elif by:
        ops.scale(x, by)
    return x
