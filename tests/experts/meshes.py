import math

import jax

from llm_jax.sharding.mesh import MeshConfig, make_mesh


def mesh_with(**sizes):
    return make_mesh(MeshConfig(**{"fsdp": 1} | sizes), jax.devices()[: math.prod(sizes.values())])
