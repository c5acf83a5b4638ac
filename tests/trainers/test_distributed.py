"""Two gloo processes on the CPU. nnU-Net's own -num_gpus needs GPUs, and is in test_cuda.py."""

import os
import socket
from copy import deepcopy

import torch
from torch import distributed, multiprocessing
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from tests import datasets, running

CASES = {
    "SUNetPPTrainer": {"activation_checkpointing": True},
    "MFPNetTrainer": {"deep_supervision": False, "epochs": None, "minutes": 0.005},
    "SUNetPPPaperTrainer": {},
    "BaselineTrainer": {"deep_supervision": False},
}


def enable_distributed_training(run):
    """Repeat nnU-Net's initialisation for -num_gpus, without the calls that need CUDA."""
    run.is_ddp, run.world_size = True, distributed.get_world_size()
    run.local_rank = run.global_rank = distributed.get_rank()
    run._set_batch_size_and_oversample()
    run.network = DistributedDataParallel(run.network)
    run.loss = run._build_loss()


def get_gradients(network):
    return [p.grad.clone() for p in network.parameters() if p.requires_grad]


def flatten_weights(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])


def gather_values(value):
    distributed.all_gather_object(values := [None, None], value)
    return values


def train_resident(run, rank):
    enable_distributed_training(run)
    sampler = run.build_samplers()[0]
    assert sampler.pool.is_streamed
    first, second = gather_values(sampler.sample_batch(0))
    assert [len(batch["data"]) for batch in (first, second)] == [3, 2]
    assert not torch.equal(first["data"][:2], second["data"])
    assert len(second["unannotated"]) == 2
    assert sum(gather_values(sampler.foreground_count)) == 2
    initial = flatten_weights(run.network)
    run.run_training()
    weights = gather_values(flatten_weights(run.network))
    assert torch.equal(*weights)
    assert not torch.equal(weights[rank], initial)
    for key in ("train_losses", "mean_fg_dice"):
        first, second = gather_values(run.logger.get_value(key, None))
        assert len(first) == 2
        assert first == second


def compare_and_train(rank, dataset, partial_dataset, rendezvous):
    torch.set_num_threads(1)
    runs = [
        running.build_trainer(dataset, name, precision="float32", **CASES[name]) for name in CASES
    ]
    # The pool is smaller than the data set, so each rank also refills its own.
    resident_settings = {"batch_size": 5, "epochs": 2, "iterations": 4, "pool_gb": 3e-5}
    resident_run = running.build_trainer(partial_dataset, "MFPNetTunedTrainer", **resident_settings)
    expected = []
    for run in runs:
        # Without GPUs, batch norm cannot be synchronised, so it uses its running statistics.
        run.network.eval()
        batch, weights = next(run.get_dataloaders()[0]), deepcopy(run.network.state_dict())
        run.train_step(batch)
        expected.append((batch, get_gradients(run.network)))
        run.network.load_state_dict(weights)

    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # The loopback interface
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    for run, (batch, expected_gradients) in zip(runs, expected, strict=True):
        enable_distributed_training(run)
        run.train_step(tree_map(lambda part: part[rank::2], {**batch, "keys": batch["data"]}))
        torch.testing.assert_close(get_gradients(run.network), expected_gradients)

        run.run_training()
        distributed.barrier()
        saved = running.load_checkpoint(run)["network_weights"]
        for name, parameter in run.network.module.named_parameters():
            assert torch.equal(parameter, saved[name]), name

    train_resident(resident_run, rank)

    # As on two nodes, where each process has local rank 0.
    runs[1].local_rank = 0
    assert runs[1].build_samplers()[0].global_rank == rank
    runs[1].perform_actual_validation()

    # nnU-Net converts to SyncBatchNorm before the trainer estimates its memory.
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(runs[0].network.train())
    # One rank is short of memory, and so both must checkpoint.
    memory_settings = {"activation_checkpointing": None, "gpu_memory_gb": (8, 0.0001)[rank]}
    runs[0].settings = runs[0].settings.updated(memory_settings)
    runs[0]._configure_activation_checkpointing(runs[0].network.module)
    assert runs[0].network.module.activation_checkpointing
    distributed.destroy_process_group()


def test_training_on_two_ranks_matches_single_process_gradients(organs, partial, results, tmp_path):
    multiprocessing.spawn(compare_and_train, (organs, partial, tmp_path / "rendezvous"), nprocs=2)
    assert len(list(results.glob("*/*/fold_0/checkpoint_final.*"))) == len(CASES) + 1
    (summary,) = results.glob("*/*/fold_0/validation/summary.json")
    assert len(datasets.read_json(summary)["metric_per_case"]) == 2
