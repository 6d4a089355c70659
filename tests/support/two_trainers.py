"""python -m support.two_trainers STORE FOLDER...: trains each model in two processes.

Each keeps its own sampler's bits, and gets the mean of the two processes' gradients.
"""

import os
import sys

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

from support import policies, tiny_models


def with_fsdp(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for block in [one for one in model.modules() if type(one).__name__.endswith("DecoderLayer")]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_lora(model):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(rank, folder, wrap, adapt=lambda model: model):
    alone, model = (adapt(tiny_models.load_reference(folder).train()) for _ in range(2))
    wrapped = wrap(model)
    optimizers = [torch.optim.SGD(one.parameters(), lr=1e-3) for one in (alone, model)]
    with policies.open_policy(wrapped, dtype="f32", threads=1) as policy:
        for step in range(2):
            with torch.no_grad():
                policies.sample_and_compare(policy, 0.8, seed=2 * step + rank)
            batches = [policies.scatter(policies.random_texts([9, 20 + i], i)) for i in range(2)]
            found = policies.gradients(
                model, policy.logprobs(*batches[rank], return_entropies=True)
            )
            each = [
                policies.gradients(alone, policies.reference_values(alone, *batch, 1))
                for batch in batches
            ]
            mean = {name: (each[0][name] + each[1][name]) / 2 for name in each[0]}
            assert policies.worst_error({n: whole(one) for n, one in found.items()}, mean) < 1e-3
            for name, parameter in alone.named_parameters():
                parameter.grad = mean.get(name)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        policies.sample_and_compare(policy, 1, seed=rank).sum().backward()

        # A change in one process's shard must reach the other's engine.
        if wrap is with_fsdp and rank == 1:
            next(model.parameters()).data.to_local()[0, 0] += 1
        before = policy.llm.fingerprint
        policy.generate([[1]])
        assert (policy.llm.fingerprint != before) == (wrap is with_fsdp)
        fingerprints = [None, None]
        distributed.all_gather_object(fingerprints, policy.llm.fingerprint)
        assert fingerprints[0] == fingerprints[1]


def main(rank, store, dense, with_experts):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    train(rank, dense, torch.nn.parallel.DistributedDataParallel)
    train(rank, dense, with_fsdp)
    train(rank, dense, with_fsdp, with_lora)
    train(rank, with_experts, with_fsdp)
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, tuple(sys.argv[1:]), nprocs=2, start_method="fork")
