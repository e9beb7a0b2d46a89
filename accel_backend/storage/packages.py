"""A plan with its built kernels: all that another process needs to run it."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from accel_backend.planning.graph import Graph
from accel_backend.planning.plan import Domain, Launch, Plan
from accel_backend.runtime import Launcher, Runtimes
from accel_backend.storage import codec
from accel_backend.storage.codec import Unstorable


@dataclass(frozen=True, eq=False)
class Package:
    domain: Domain
    needs: Mapping[torch.device, tuple[str, ...]]  # the features of each device that has kernels
    content: bytes

    @staticmethod
    def of(plan: Plan) -> "Package":
        """For a plan whose kernels have been built."""
        distinct = {launch.program: launch for launch in plan.launches}
        kernels = tuple(
            (each.device, each.runtime.pack(each.program)) for each in distinct.values()
        )
        if any(packed is None for _, packed in kernels):
            raise Unstorable("its target cannot store kernels")
        places = {program: place for place, program in enumerate(distinct)}
        launched = tuple(places[launch.program] for launch in plan.launches)
        needs = {each.device: each.runtime.features() for each in distinct.values()}
        content = zlib.compress(codec.dumps((plan, kernels, launched)).encode())
        return Package(plan.domain, needs, content)

    def to_bytes(self) -> bytes:
        return codec.dumps((self.domain, self.needs)).encode() + b"\n" + self.content

    @staticmethod
    def from_bytes(data: bytes) -> "Package":
        header, _, content = data.partition(b"\n")
        domain, needs = codec.loads(header)
        return Package(domain, needs, content)

    def misfit(self, runtimes: Runtimes) -> str:
        """Why this machine cannot run it, if it cannot."""
        for device, needed in self.needs.items():
            if not set(needed) <= set(found := runtimes[device].features()):
                return f"its {device} kernels need {', '.join(needed)}; here is {', '.join(found)}"
        return ""

    def unpack(self, graph: Graph, runtimes: Runtimes) -> tuple[Plan, dict[Launch, Launcher]]:
        plan, kernels, launched = codec.loads(zlib.decompress(self.content), graph=graph)
        loaded = [runtimes[device].unpack(packed) for device, packed in kernels]
        return plan, dict(zip(plan.launches, map(loaded.__getitem__, launched), strict=True))
