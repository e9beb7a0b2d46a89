"""Forked processes for tests. They start at once, because torch is already imported."""

import multiprocessing

import torch

PATIENCE = 240  # seconds, after which a process counts as hung


def exit_codes(*jobs, threads=1):
    """Run the jobs at the same time, each in its own process."""

    def run(job):
        if threads:  # as in a DataLoader worker: OpenMP's threads do not survive a fork
            torch.set_num_threads(threads)
        job()

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run, args=(job,)) for job in jobs]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(PATIENCE)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
