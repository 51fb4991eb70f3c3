"""The collectives of a compiled program, read from its HLO."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" = (?P<result>.*?) (?P<kind>{_KINDS})(?P<start>-start)?\((?P<operands>[^()]*)")
_CALLED = re.compile(r"(body|calls|to_apply)=%([^\s,]+)")
_TRIPS = re.compile(r"known_trip_count\W+n\W+(\d+)")
_ARRAY = re.compile(r"([a-z]+(\d*)\w*)\[([\d,]*)\]")
# The ways in which XLA writes the devices that take part.
_IOTA = r"\[(?P<shape>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?"
_PAIRS = re.compile(r"source_target_pairs=\{([\d,{}]*)\}")
_LISTED_GROUPS = re.compile(r"replica_groups=\{\{([\d,]*)")
_IOTA_GROUPS = re.compile(rf"replica_groups=\[\d+,(?P<group_size>\d+)\]<={_IOTA}")
_MESH_GROUPS = re.compile(rf"replica_groups=mesh\[(?P<mesh>.*?)\](?:, device_ids=\({_IOTA}\))? \{{(?P<axes>.*?)\}}")


class Collective(NamedTuple):
    kind: str
    axes: tuple[str, ...]  # of the mesh, along which it runs
    dtype: str
    shape: tuple[int, ...]  # of its result on one device, without sides of 1
    bytes: int


def read_collectives(hlo: str, mesh: Mapping[str, int]) -> list[Collective]:
    """One for each array that a collective in the text gives. One in a loop counts once."""
    return [collective for _, collective in _by_computation(hlo, mesh)]


def sent_bytes(hlo: str, mesh: Mapping[str, int]) -> dict[str, int]:
    """What one device sends along each mesh axis, with every turn of the loops, if the collectives go round rings."""
    runs, sent = _runs(hlo), dict.fromkeys(mesh, 0.0)
    for computation, collective in _by_computation(hlo, mesh):
        size = runs[computation] * collective.bytes
        if collective.kind == "reduce-scatter":
            size *= math.prod(mesh[axis] for axis in collective.axes)
        for axis in reversed(collective.axes):  # The inner axis goes first, and leaves a part for the next.
            share = 1 if collective.kind == "collective-permute" else 1 - 1 / mesh[axis]
            sent[axis] += size * share * (2 if collective.kind == "all-reduce" else 1)
            if collective.kind not in ("all-to-all", "collective-permute"):  # These move all of it along each axis.
                size //= mesh[axis]
    return {axis: int(size) for axis, size in sent.items()}


def _name(header: str) -> str:
    return header.removeprefix("ENTRY ").removeprefix("%").partition(" ")[0]


def _runs(hlo: str) -> dict[str, int]:
    """How often each computation runs. The text has each one ahead of its callers, so it is read from the end."""
    runs: dict[str, int] = collections.defaultdict(int)
    calls: list[tuple[str, int]] = []
    for line in reversed(hlo.splitlines()):
        if line.startswith(("%", "ENTRY")):
            if line.startswith("ENTRY"):
                runs[_name(line)] = 1
            for called, times in calls:
                runs[called] += times * runs[_name(line)]
            calls = []
        elif call := _CALLED.search(line):
            trips = _TRIPS.search(line) if call[1] == "body" else None
            calls.append((call[2], int(trips[1]) if trips else 1))
    return runs


def _by_computation(hlo: str, mesh: Mapping[str, int]) -> Iterator[tuple[str, Collective]]:
    chains = set()
    computation = ""
    for line in hlo.splitlines():
        if line.startswith(("%", "ENTRY")):
            computation = line
        instruction, _, _ = line.partition(", metadata=")
        match = _COLLECTIVE.search(instruction)
        if not match:
            continue
        # The TPU compiler spreads one collective over the fusions that it overlaps, as a chain of copies.
        if chain := re.search(r'chain_id="\d+"', line):
            if chain[0] in chains:
                continue
            chains.add(chain[0])
        kind = match["kind"]
        arrays = _ARRAY.findall(match["result"])
        if computation.startswith("%all-reduce-scatter"):  # A TPU's reduce-scatter is such a fusion.
            kind = "reduce-scatter"
            _, _, result = computation.rpartition("->")
            arrays = _ARRAY.findall(result)
        elif match["start"] and (kind != "all-reduce" or match["result"].startswith("((")):  # Its operands come first.
            operands = max(match["operands"].count("%"), 1)
            arrays = arrays[operands : 2 * operands]
        group = _first_group(line, devices=math.prod(mesh.values()))
        coordinates = np.unravel_index(group, tuple(mesh.values()))
        axes = tuple(name for name, along in zip(mesh, coordinates, strict=True) if len(set(along)) > 1)
        if not axes:  # It is a copy within each device.
            continue
        for dtype, bits, dimensions in arrays:
            shape = tuple(size for size in _numbers(dimensions) if size != 1)
            element_bits = int(bits) if bits else 8  # `pred` names none.
            yield _name(computation), Collective(kind, axes, dtype, shape, math.prod(shape) * element_bits // 8)


def summarise(found: list[Collective]) -> list[dict[str, Any]]:
    """For each kind and each set of axes: how many arrays, and the largest."""
    groups = collections.defaultdict(list)
    for collective in sorted(found, key=lambda collective: -collective.bytes):
        groups[collective.kind, collective.axes].append(collective)
    return [
        {
            "kind": kind,
            "axes": list(axes),
            "count": len(group),
            "largest_bytes": group[0].bytes,
            "largest": f"{group[0].dtype}{list(group[0].shape)}",
        }
        for (kind, axes), group in groups.items()
    ]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(dimensions: str, order: str | None) -> np.ndarray:
    shape = _numbers(dimensions)
    ids = np.arange(math.prod(shape)).reshape(shape)
    return ids.transpose(_numbers(order)) if order else ids


def _first_cycle(pairs: list[int]) -> list[int]:
    """From source, target, source, target, ...: the devices that the first one to send passes its array along."""
    target_of = dict(zip(pairs[::2], pairs[1::2], strict=True))
    device = next((source for source, target in target_of.items() if source != target), 0)  # All may keep their own.
    cycle = []
    while device not in cycle:
        cycle.append(device)
        device = target_of.get(device, device)
    return cycle


def _first_group(line: str, devices: int) -> list[int]:
    """The places in the mesh of the devices that take part with the first."""
    if match := _PAIRS.search(line):
        return _first_cycle(_numbers(match[1]))
    if match := _LISTED_GROUPS.search(line):
        return _numbers(match[1])
    if match := _IOTA_GROUPS.search(line):
        ids = _iota(match["shape"], match["order"]).ravel()
        return ids[: int(match["group_size"])].tolist()
    if match := _MESH_GROUPS.search(line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", match["mesh"])}
        ids = _iota(match["shape"] or str(devices), match["order"]).reshape(tuple(sizes.values()))
        index = tuple(slice(None) if f"'{name}'" in match["axes"] else 0 for name in sizes)
        return ids[index].ravel().tolist()
    if "replica_groups={}" in line:
        return list(range(devices))
    raise ValueError(f"Cannot read the devices of this collective: {line:.300}")
