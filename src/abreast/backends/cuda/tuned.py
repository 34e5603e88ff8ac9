"""Runs a fused stage through its Triton kernel."""

import torch
from torch import Tensor

from abreast.backends.cuda.abi import Tiling
from abreast.backends.cuda.feed import Fed
from abreast.backends.cuda.kernels import attention, matmul, routing, rows
from abreast.backends.cuda.kernels.sample import pick
from abreast.backends.torch.experts import experts
from abreast.backends.torch.ops import Frame, run_linears
from abreast.backends.torch.weights import Quantized, TorchWeights
from abreast.program import ops
from abreast.program.stages import Stage

__all__ = ["pick", "run_tuned"]


@torch.inference_mode()
def run_tuned(stage: Stage, frame: Frame, weights: TorchWeights, cache: Tensor, fed: Fed, tiling: Tiling) -> None:
    def multiply(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        return matmul.matmul(x, weight.to(x.device, non_blocking=True), bias, tiling)

    def norm(op: ops.Norm, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor]:
        return rows.add_norm(op, x, y, weights.vector(op.gain), weights.vector(op.bias) if op.bias else None)

    values = frame.values
    match stage:
        case [ops.Linear(), *_]:
            run_linears(stage, frame, weights, multiply)
        case [ops.Add() as add, ops.Norm() as op]:
            values[add.out], values[op.out] = norm(op, values[add.x], values[add.y])
        case [ops.Norm() as op]:
            _, values[op.out] = norm(op, values[op.x], None)
        case [ops.Rope() as q, ops.Rope() as k, ops.Store() as store]:
            stored = values[k.x], values[store.values], cache[store.layer]
            values[q.out] = rows.rope_store(values[q.x], frame.turns(q.rotation), stored, frame.slots)
        case [ops.Rope() as q]:
            values[q.out] = rows.rope_store(values[q.x], frame.turns(q.rotation), None, frame.slots)
        case [ops.Store() as store]:
            rows.rope_store(None, None, (values[store.keys], values[store.values], cache[store.layer]), frame.slots)
        case [ops.Attend() as attend]:
            values[attend.out] = attention.attend(attend, values[attend.x], cache[attend.layer], fed, tiling)
        case [ops.Activation() as gate]:
            values[gate.out] = rows.activation(gate.function, values[gate.x], values[gate.y] if gate.y else None)
        case [ops.Route() as route]:
            values[route.out], frame.routing = routing.route(route, values[route.x], values[route.scores])
        case [ops.Experts() as layer] if frame.routing:
            x, slab = values[layer.x], weights.slab(layer.matrices[0])
            if slab is None:  # they are on the host, or each takes its inputs in an order of its own
                values[layer.out] = experts(x, [weights[it] for it in layer.matrices], frame.routing, multiply)
            else:
                values[layer.out] = matmul.matmul(x, slab, None, tiling, frame.routing.starts)
        case [ops.Mix() as mix] if frame.routing:
            values[mix.out] = routing.mix(values[mix.x], frame.routing)
        case _:
            raise NotImplementedError(type(stage[0]).__name__)
