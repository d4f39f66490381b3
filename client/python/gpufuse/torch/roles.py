"""Which of a piece's arguments are constants, and the models that were loaded with them.

Dynamo passes parameters as arguments, and uses one graph for all modules that look alike. So there
is a model for each set of parameters that the piece has been shown, for as long as they live.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from ..connection import Connection
from ..model import Model
from .exchange import to_operand
from .snapshot import Snapshot, addresses
from .translation import Port

_MOST_RELOADS = 3  # in a row


class Roles:
    def __init__(self, ports: Mapping[int, Port], weights: Set[int]) -> None:
        fixed = [at for at, port in ports.items() if str not in map(type, port.shape)]
        self.constants = [at for at in fixed if at in weights]
        self._inputs = [(at, port) for at, port in ports.items() if at not in self.constants]
        self._loaded: dict[tuple[int, ...], tuple[Model, Snapshot]] = {}
        self._latest: Snapshot | None = None
        self._reloads = 0

    def operands(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return {port.name: to_operand(arguments[at], port) for at, port in self._inputs}

    def sole_model(self, connection: Connection | None) -> Model | None:
        models = [model for model, _ in list(self._loaded.values())]
        return models[0] if len(models) == 1 and models[0].connection is connection else None

    def model_for(self, arguments: Sequence[Any], connection: Connection | None) -> Model | None:
        weights = [arguments[at] for at in self.constants]
        if (loaded := self._loaded.get(addresses(weights))) is None:
            return None
        model, snapshot = loaded
        if model.connection is not connection or snapshot.changed(weights):
            return None
        self._reloads = 0
        return model

    def snapshot(self, arguments: Sequence[Any]) -> Snapshot:
        weights = [arguments[at] for at in self.constants]
        key = addresses(weights)
        return Snapshot(weights, on_free=lambda _: self._loaded.pop(key, None))

    def keep(self, model: Model, snapshot: Snapshot) -> None:
        self._loaded[snapshot.addresses], self._latest = (model, snapshot), snapshot

    def restless(self, arguments: Sequence[Any]) -> set[int]:
        """Before a load: constants that change at every call, and so had better be inputs.

        If they are most of the bytes, this is training or a search, after which serving may follow.
        """
        weights, latest = [arguments[at] for at in self.constants], self._latest
        if latest is None:
            return set()
        is_in_place = latest.addresses == addresses(weights)
        changed = latest.freed() or (latest.changed(weights) if is_in_place else [])
        sizes = [weight.nbytes for weight in weights]
        is_state = bool(changed) and 2 * sum(sizes[index] for index in changed) < sum(sizes)
        self._reloads = self._reloads + 1 if is_state else 0
        return {self.constants[index] for index in changed if self._reloads > _MOST_RELOADS}
