"""The Ray Data example, on a local cluster. `make test-recipes` runs it."""

import numpy as np
import psutil
import pytest
import torch

import fxlower
from fxlower.programs import packed
from fxlower.runtime import cache


@pytest.mark.optional
def test_workers_map_one_copy_of_the_weights(tmp_path, monkeypatch):
    import ray

    from examples.ray_data import predictions

    # Ray then reports nothing, and does not ask the clouds' metadata services where it runs.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    model, rows = torch.nn.Linear(1024, 1024), torch.randn(600, 1024)
    fxlower.lower(model, examples=[(rows[:2],), (rows[:3],)], freeze=True).save(path := tmp_path / "model.fxl")
    with ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20):
        source = ray.data.from_items([{"input": each} for each in rows.numpy()], override_num_blocks=10)
        batches, sharers = [], set()
        for batch in predictions(path, source, workers=2).iter_batches(batch_size=64):
            batches.append(batch)
            sharers |= mapping(cache.directory(packed.FOLDER))
    given, results = (torch.tensor(np.concatenate([each[key] for each in batches])) for key in ("input", "result"))
    torch.testing.assert_close(given.sort(0).values, rows.sort(0).values)
    torch.testing.assert_close(results, model(given))
    assert len(sharers) == 2


def mapping(folder):
    """The processes below this one that map a file of the folder."""
    maps = {each.pid: each.as_dict(["memory_maps"])["memory_maps"] or () for each in psutil.Process().children(True)}
    return {pid for pid, own in maps.items() if any(each.path.startswith(str(folder)) for each in own)}
