"""Random numbers in torch that come from a seed, and not from torch's global generators.

Those belong to the whole process. To seed them, even for a moment, would disturb every other thread that draws from
them, and that thread's draws would change the fit.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

HOST = torch.device("cpu")

_turn = threading.RLock()  # at torch's global generators


def seed_of(*keys: int) -> int:
    """A seed of 32 bits that depends on `keys` alone. Keys that are close give seeds that are not."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


class Stream:
    """The random numbers that torch would give after `torch.manual_seed(seed_of(*keys))`, from generators of its own.

    Attributes
    ----------
    n_redirected : int
        How many operations have drawn from it inside `redirected`.
    """

    def __init__(self, *keys: int) -> None:
        self.seed = seed_of(*keys)
        self.n_redirected = 0
        self._generators: dict[torch.device, torch.Generator] = {}

    def generator(self, device: torch.device) -> torch.Generator:
        """The generator for tensors on a device."""
        device = _global_generator(device).device
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self._generators[device]

    def place(self) -> dict[torch.device, Tensor]:
        """How far the stream has come, for `repeating`."""
        return {device: generator.get_state() for device, generator in self._generators.items()}

    @contextmanager
    def repeating(self, place: dict[torch.device, Tensor]) -> Iterator[None]:
        """Inside, the stream gives again what it gave after a `place`. Then it goes on from where it was."""
        present = self._generators
        self._generators = {device: torch.Generator(device).set_state(state) for device, state in place.items()}
        try:
            yield
        finally:
            self._generators = present

    @contextmanager
    def redirected(self) -> Iterator[None]:
        """Inside, whatever this thread would draw from a global generator comes from the stream.

        Every torch operation then passes through Python, which takes some microseconds.
        """
        mode = _UncompiledRedirection if "torch._dynamo" in sys.modules else _Redirection
        _push_mode(mode(self))  # a `with` block would also set flags of the whole process, which threads mix up
        try:
            yield
        finally:
            _pop_mode()

    @contextmanager
    def lent(self, device: torch.device) -> Iterator[None]:
        """Inside, the global generators of the host and of a device are the stream's. Their states return afterwards.

        This is the last resort, since another thread that draws meanwhile takes the stream's numbers.
        """
        pairs = {self.generator(place): _global_generator(place) for place in (HOST, device)}
        with _turn:
            states = [shared.get_state() for shared in pairs.values()]
            for own, shared in pairs.items():
                shared.set_state(own.get_state())
            try:
                yield
            finally:
                for (own, shared), state in zip(pairs.items(), states, strict=True):
                    own.set_state(shared.get_state())
                    shared.set_state(state)

    def dropout_factors(self, x: Tensor, rate: float) -> Tensor:
        """0 for each unit that is dropped, and else `1 / (1 - rate)`. Torch draws them so on the CPU."""
        if rate == 1:
            return torch.zeros_like(x)
        return torch.empty_like(x).bernoulli_(1 - rate, generator=self.generator(x.device)).div_(1 - rate)


def _global_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


class _Redirection(TorchDispatchMode):
    """Gives a stream's generator to each random operation that was called without one."""

    supports_higher_order_operators = True

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would compile nothing. Compiled code draws its seeds by an ordinary operation."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise a prediction would import the compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _may_draw(operation):
            return operation(*args, **(kwargs or {}))
        names = _argument_names(operation)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        if given.get("generator") is not None or given.get("train") is False:
            return operation(**given)
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        device = given.get("device") or (tensors[0].device if tensors else HOST)
        if seedable := _with_generator(operation):
            self.stream.n_redirected += 1
            return seedable(**given | {"generator": self.stream.generator(device)})
        if operation is torch.ops.aten.native_dropout.default:
            self.stream.n_redirected += 1
            factors = self.stream.dropout_factors(given["input"], given["p"])
            return given["input"] * factors, factors != 0
        if given.get("dropout_p") or given.get("dropout"):  # a GPU's fused attention or RNN, which takes no generator
            self.stream.n_redirected += 1
            with self.stream.lent(device):
                return operation(**given)
        return operation(**given)


class _UncompiledRedirection(_Redirection):
    """For a process that may use `torch.compile`, which must not compile the redirection itself."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    __torch_dispatch__ = _Redirection.__torch_dispatch__


@cache
def _may_draw(operation: Any) -> bool:
    return isinstance(operation, OpOverload) and torch.Tag.nondeterministic_seeded in operation.tags


def _argument_names(operation: OpOverload) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]


@cache
def _with_generator(operation: OpOverload) -> OpOverload | None:
    """The overload of an operation that takes the same arguments and a generator, if there is one."""
    wanted = {*_argument_names(operation), "generator"}
    packet = operation.overloadpacket
    overloads = [operation, *(getattr(packet, name) for name in packet.overloads())]
    return next((overload for overload in overloads if set(_argument_names(overload)) == wanted), None)
