"""The checksums of a checkpoint's arrays, computed where the arrays lie. docs/formats.md defines them."""

import jax
import jax.numpy as jnp
import numpy as np

_TAKEN_AS_ZERO = 2.0**-100


def checksums_and_finite(arrays: list[jax.Array]) -> tuple[list[int], list[bool]]:
    """Each array's checksum, and whether it is finite."""
    checksums, not_finite = np.asarray(_check_all(arrays)).T
    return checksums.tolist(), (not_finite == 0).tolist()


def rounded_checksums(arrays: list[jax.Array]) -> list[int]:
    """Those of the arrays in bfloat16, so the same whether they are held in that or in float32."""
    return np.asarray(_check_all_rounded(arrays))[:, 0].tolist()


def _fmix32(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser. It is part of the stored format, so it is shared with nothing that might be tuned."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)


def _bits(array: jax.Array) -> jax.Array:
    """Each element's, as a uint32. An optimizer's state may hold integers, booleans and narrow floats."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    return array.astype(jnp.uint32)


@jax.jit
def _check_all(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([_check_one(array) for array in arrays])


@jax.jit
def _check_all_rounded(arrays: list[jax.Array]) -> jax.Array:
    rounded = [array.astype(jnp.bfloat16) for array in arrays]
    # Chips differ in whether a cast keeps the smallest values.
    return _check_all([jnp.where(jnp.abs(array) < _TAKEN_AS_ZERO, 0, array) for array in rounded])


@jax.jit  # So that it is traced once for each shape.
def _check_one(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A sum is the same on every mesh. Hashing each value with its place keeps errors from cancelling in it."""
    place = jnp.uint32(0)
    for axis, size in enumerate(array.shape):  # Not a reshaped arange, which each device might hold whole.
        place = place * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    hashes = _fmix32(_bits(array) + (place + 1) * jnp.uint32(0x9E3779B9))
    # One reduction for both: for two, a CPU would first write out copies as large as the array.
    return jax.lax.reduce(
        (hashes, (~jnp.isfinite(array)).astype(jnp.uint32)),
        (np.uint32(0), np.uint32(0)),
        lambda one, other: (one[0] + other[0], one[1] | other[1]),
        range(array.ndim),
    )
