"""The (data, fsdp, tensor) mesh, with `expert` and `sequence` for the runs that ask for them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
import pydantic
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from llm_jax.errors import UserError
from llm_jax.settings.schema import Settings
from llm_jax.sharding.axes import OPTIONAL, mesh_axes, shards

NAMES = ("data", "fsdp", "tensor")  # that every mesh has
ALL_NAMES = ("data", "fsdp", "expert", "sequence", "tensor")  # The later an axis, the nearer its devices lie.

# What a mesh must divide: the setting's name, to its size and logical axis.
Dimensions = Mapping[str, tuple[int, str]]


class MeshConfig(Settings):
    data: pydantic.StrictInt = 1
    fsdp: pydantic.StrictInt = -1
    tensor: pydantic.StrictInt = 1
    expert: pydantic.StrictInt = 1
    sequence: pydantic.StrictInt = 1

    @pydantic.field_validator(*ALL_NAMES)
    @classmethod
    def _check_size(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError(f"should be positive, or -1 for the remaining devices, not {size}")
        return size

    @pydantic.model_serializer(mode="wrap")
    def _without_unused_axes(self, serialize: pydantic.SerializerFunctionWrapHandler) -> dict[str, int]:
        return {name: size for name, size in serialize(self).items() if name in self.shape}

    @classmethod
    def without_superseded(cls, values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """Only one axis can take the remaining devices."""
        if -1 not in changes.values():
            return values
        return {name: 1 if size == -1 else size for name, size in values.items()}

    @property
    def shape(self) -> dict[str, int]:
        """The axes that the mesh has, in its order, with their sizes."""
        return {name: getattr(self, name) for name in ALL_NAMES if name in NAMES or getattr(self, name) != 1}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape.values())

    def __str__(self) -> str:
        return " ".join(f"mesh.{name}={size}" for name, size in self.shape.items())

    def resolve(self, devices: int, dimensions: Dimensions) -> Self:
        """The same mesh with -1 filled in, if it covers `devices` and divides all of `dimensions`."""
        resolved = self._fill_in(devices)
        needed = math.prod(resolved.sizes)
        if needed != devices:
            fault = f"{resolved} needs {needed} devices, but {devices} can be used."
        else:
            fault = resolved.undivided(dimensions)
        if not fault:
            return resolved
        valid = [mesh for mesh in all_meshes(devices, self.names) if not mesh.undivided(dimensions)]
        if valid:
            nearest = min(valid, key=resolved._distance)
            dropped = "".join(f" mesh.{name}=1" for name in self.names if name not in nearest.names)
            fault += f" The nearest valid mesh is {nearest}{dropped}."
        raise UserError(fault)

    def _fill_in(self, devices: int) -> Self:
        """Gives the axis of size -1 the devices that the others leave."""
        sizes = self.shape
        if self.fsdp == -1 and self.sizes.count(-1) > 1:
            sizes["fsdp"] = 1  # fsdp takes the rest only when no other axis asks for it.
        free_axes = [name for name, size in sizes.items() if size == -1]
        if len(free_axes) > 1:
            raise UserError(f"Only one of {' and '.join(f'mesh.{name}' for name in free_axes)} can be -1.")
        if free_axes:
            taken = math.prod(size for size in sizes.values() if size != -1)
            sizes[free_axes[0]] = max(1, devices // taken)
        return self.replace(**sizes)

    def undivided(self, dimensions: Dimensions) -> str:
        """Names the first dimension that this mesh does not divide, if there is one."""
        if self.expert > 1 and dimensions and all(axis != "experts" for _, axis in dimensions.values()):
            return f"mesh.expert = {self.expert} has no experts to spread. Set model.num_experts."
        shape = self.shape
        for name, (size, axis) in dimensions.items():
            pieces = shards(axis, shape)
            if size % pieces != 0:
                (cut,) = mesh_axes([axis], shape)
                cutters = " x ".join(f"mesh.{mesh_axis}" for mesh_axis in cut)
                nearest = max(1, round(size / pieces)) * pieces
                return f"{cutters} = {pieces} does not divide {name} = {size}; it would divide {nearest}."
        return ""

    def _distance(self, other: "MeshConfig") -> float:
        return sum(abs(math.log(getattr(self, name) / getattr(other, name))) for name in ALL_NAMES)


def all_meshes(devices: int, optional: Collection[str] = ()) -> Iterator[MeshConfig]:
    """Every mesh of (data, fsdp, tensor), and of those of `expert` and `sequence` that are named in `optional`."""
    names = [*(name for name in OPTIONAL if name in optional), "data", "tensor"]
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    for sizes in itertools.product(divisors, repeat=len(names)):
        if devices % math.prod(sizes) == 0:
            yield MeshConfig(fsdp=devices // math.prod(sizes), **dict(zip(names, sizes, strict=True)))


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Follows the physical topology. Between slices, only `data` crosses the slow network."""
    devices = list(jax.devices() if devices is None else devices)
    config = config.resolve(len(devices), {})
    data, *inner = config.sizes
    slices = slice_count(devices)
    if slices > 1 and data % slices == 0:
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // slices, *inner), (slices, *[1] * len(inner)), devices, allow_split_physical_axes=True
        )
    elif slices > 1 and devices[0].platform == "tpu":
        raise UserError(f"The devices lie in {slices} slices, so mesh.data should be a multiple of {slices}.")
    else:  # GPU nodes count as slices too, but their network can carry fsdp. Ids keep `tensor` within a node.
        grid = mesh_utils.create_device_mesh(config.sizes, devices, allow_split_physical_axes=True)
    return mesh_from(grid, config.names)


def mesh_from(grid: np.ndarray, names: Sequence[str] = NAMES) -> Mesh:
    return Mesh(grid, tuple(names), axis_types=(AxisType.Auto,) * len(names))


def slice_count(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})
